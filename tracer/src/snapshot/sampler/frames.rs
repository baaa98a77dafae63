//! The native frames of a sample, with each address named only once.

use std::ops::ControlFlow;

use foldhash::HashMap;

use super::Subject;
use crate::snapshot::modules::Modules;
use crate::snapshot::python;
use crate::snapshot::registers::Position;
use crate::timeline::snapshot::NativeFrame;

const MAX_FRAMES: usize = 48;
const MAX_NAMES: usize = 4096;

#[derive(Default)]
pub struct NativeFrames {
    /// An index of the modules.
    pub interpreter: Option<usize>,
    /// By address.
    names: HashMap<u64, NativeFrame>,
}

impl NativeFrames {
    pub fn new(modules: &Modules) -> Self {
        Self { interpreter: modules.all.iter().position(python::is_interpreter), names: HashMap::default() }
    }

    /// Innermost first. Where Python's frames are known, they say more than the interpreter's own, so it stops at those.
    pub fn at(&mut self, subject: &mut Subject, position: &Position, has_python: bool) -> Vec<NativeFrame> {
        if self.names.len() >= MAX_NAMES {
            self.names.clear();
        }
        let Modules { all, unwinder } = &mut subject.modules;
        let mut frames = Vec::new();
        unwinder.walk(&subject.process, position, all, |frame| {
            if has_python && Some(frame.module) == self.interpreter || frames.len() == MAX_FRAMES {
                return ControlFlow::Break(());
            }
            frames.push(self.names.entry(frame.pc).or_insert_with(|| without_address(frame.named(all))).clone());
            ControlFlow::Continue(())
        });
        frames
    }
}

/// With it, hardly two samples of a running function would be alike.
fn without_address(frame: NativeFrame) -> NativeFrame {
    NativeFrame { address: 0, ..frame }
}
