//! Native stacks, by each file's own unwind tables. A stack stops where they do: no frame is guessed.

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Deref};
use std::sync::Arc;

use framehop::{
    CacheNative, ExplicitModuleSectionInfo, FrameAddress, MayAllocateDuringUnwind, Unwinder as _, UnwinderNative,
};

use super::registers::Position;
use crate::libraries::function::bare_name;
use crate::target::binary::{Address, Binary, demangle};
use crate::target::process::Process;
use crate::target::sites::FrameBase;
use crate::target::symbolize::Module;
use crate::timeline::snapshot::NativeFrame;

const MAX_FRAMES: usize = 256;

/// A table of a file, to the end of its segment.
struct Table(Arc<Binary>, Address);

impl Deref for Table {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0.bytes_from(self.1).unwrap_or_default()
    }
}

#[derive(Clone, Copy)]
pub struct Frame {
    /// An index of the modules.
    pub module: usize,
    pub pc: u64,
    pub sp: u64,
}

impl Frame {
    pub fn named(self, modules: &[Module]) -> NativeFrame {
        let module = &modules[self.module];
        let address = module.in_file(self.pc);
        NativeFrame {
            function: module.binary.symbol_at(address).map(|function| bare_name(&demangle(&function.name)).into()),
            module: module.name().into(),
            address: address.0,
        }
    }
}

#[derive(Default)]
pub struct Unwinder {
    tables: UnwinderNative<Table, MayAllocateDuringUnwind>,
    cache: CacheNative<MayAllocateDuringUnwind>,
    /// By the start of each mapped region, the index of its module. Modules count in the order in which they were added.
    regions: BTreeMap<u64, usize>,
    modules: usize,
}

impl Unwinder {
    pub fn add(&mut self, module: &Module) {
        self.regions.extend(module.mapped.regions.iter().map(|region| (region.range.start, self.modules)));
        self.modules += 1;
        let Some((header, frames)) = module.binary.unwind_tables() else { return };
        let table = |address| Table(module.binary.clone(), address);
        let range = |address: Address| Some(address.0..address.0.saturating_add(table(address).len() as u64));
        let sections = ExplicitModuleSectionInfo {
            eh_frame_svma: range(frames),
            eh_frame: Some(table(frames)),
            eh_frame_hdr_svma: range(header),
            eh_frame_hdr: Some(table(header)),
            base_svma: 0,
            text_svma: None,
            text: None,
            stubs_svma: None,
            stub_helper_svma: None,
            got_svma: None,
            unwind_info: None,
            debug_frame: None,
            text_segment_svma: None,
            text_segment: None,
        };
        let mut code =
            module.mapped.regions.iter().filter(|region| region.executable).map(|region| region.range.clone());
        if let Some(first) = code.next() {
            let range = first.start..code.next_back().unwrap_or(first).end;
            self.tables.add_module(framehop::Module::new(String::new(), range, module.bias, sections));
        }
    }

    /// Innermost first, and whether they reach the thread's first frame.
    pub fn unwind(&mut self, process: &Process, position: &Position, modules: &[Module]) -> (Vec<NativeFrame>, bool) {
        let mut frames = Vec::new();
        let is_whole = self.walk(process, position, modules, |frame| {
            frames.push(frame.named(modules));
            ControlFlow::Continue(())
        });
        (frames, is_whole)
    }

    /// Shows `visit` each frame, innermost first. Says whether it got to the thread's first frame.
    pub fn walk(
        &mut self,
        process: &Process,
        position: &Position,
        modules: &[Module],
        mut visit: impl FnMut(Frame) -> ControlFlow<()>,
    ) -> bool {
        #[cfg(target_arch = "x86_64")]
        let (mut registers, frame_pointer) = (
            framehop::x86_64::UnwindRegsX86_64::new(position.pc, position.sp, position.fp),
            framehop::x86_64::UnwindRegsX86_64::bp,
        );
        #[cfg(target_arch = "aarch64")]
        let (mut registers, frame_pointer) = {
            use framehop::aarch64::{PtrAuthMask, UnwindRegsAarch64 as Registers};
            let mask = PtrAuthMask(u64::MAX >> 16);
            (Registers::new_with_ptr_auth_mask(mask, position.link, position.sp, position.fp), Registers::fp)
        };
        let mut read = |address: u64| {
            let copied =
                address.checked_sub(position.sp).and_then(|into| position.stack.get(into as usize..)?.first_chunk());
            // The outer frames of a deep stack stand still while the inner ones run.
            copied.map(|word| u64::from_ne_bytes(*word)).or_else(|| process.peek(address)).ok_or(())
        };
        let mut address = FrameAddress::from_instruction_pointer(position.pc);
        let mut has_left_vdso = false;
        for _ in 0..MAX_FRAMES {
            let pc = address.address_for_lookup();
            let index = self
                .regions
                .range(..=pc)
                .next_back()
                .map(|(_, &index)| index)
                .filter(|&index| modules[index].mapped.holds(pc));
            if let Some(module) = index
                && visit(Frame { module, pc, sp: registers.sp() }).is_break()
            {
                break;
            }
            has_left_vdso |= index.is_some();
            let module = index.map(|index| &modules[index]);
            let rule = module.and_then(|it| it.binary.unwind_entry(it.in_file(pc))?.frame(it.in_file(pc)));
            // The kernel's own code for the clock has no file, and keeps a frame pointer.
            let is_in_vdso = !has_left_vdso && position.fp != 0;
            if !is_in_vdso && rule.is_none_or(|rule| rule.base == FrameBase::Fp && frame_pointer(&registers) == 0) {
                break;
            }
            match self.tables.unwind_frame(address, &mut registers, &mut self.cache, &mut read) {
                Ok(caller) => match caller.and_then(FrameAddress::from_return_address) {
                    Some(caller) => address = caller,
                    // On arm64 a leaf's caller is in a register that may be unknown, which looks like the end.
                    None => return address.is_return_address() || position.link != 0,
                },
                Err(_) => break,
            }
        }
        false
    }
}
