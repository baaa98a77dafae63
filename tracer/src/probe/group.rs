//! The probes of one set in one file.

use std::sync::Arc;

use foldhash::HashMap;
use tracer_common::{EARLY_ARGUMENTS, Plan, Test, word};

use super::field::{Condition, Field, Place, Root};
use super::{Description, Edge, Key, Layout, SiteDescription, result};
use crate::target::binary::{Address, Arch, Binary, FileOffset, Function};
use crate::target::code::Abi;
use crate::target::sites::{self, EntryNeeds, ExitNeeds, Frame, FrameBase, SiteError};
use crate::timeline::unread::{Unread, Yield};

/// What to capture of one function.
#[derive(Clone, Debug)]
pub struct Spec {
    role: &'static str,
    name: Option<String>,
    entry: Vec<Field>,
    /// `None` if only the entry is probed.
    exit: Option<Vec<Field>>,
    return_probe: bool,
    filter: Option<Condition>,
    memo: Memo,
    /// What is unread if it cannot be probed.
    yields: Option<Yield>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Memo {
    None,
    Remember(Key),
    Recall(u8),
    Keep(u32),
    Restore(u32),
}

impl Spec {
    /// The entry alone.
    pub fn point(role: &'static str) -> Self {
        Self {
            role,
            name: None,
            entry: Vec::new(),
            exit: None,
            return_probe: false,
            filter: None,
            memo: Memo::None,
            yields: Some(Yield::Calls),
        }
    }

    /// From the entry to the exit instructions.
    pub fn span(role: &'static str) -> Self {
        Self { exit: Some(Vec::new()), ..Self::point(role) }
    }

    /// A span with the 32-bit status that the function returns.
    pub fn call(role: &'static str) -> Self {
        Self { exit: Some(vec![result().u32(Key::RESULT)]), ..Self::point(role) }
    }

    /// Allows a return probe, which would abort the process if an exception or a stack switch left the function.
    pub fn may_probe_return(self, allowed: bool) -> Self {
        Self { return_probe: allowed, ..self }
    }

    /// `None` for a function that no check needs.
    pub fn yielding(self, yields: Option<Yield>) -> Self {
        Self { yields, ..self }
    }

    pub fn entry_only(self) -> Self {
        Self { exit: None, ..self }
    }

    /// The name to show in place of the symbol's.
    pub fn named(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    pub fn with(mut self, fields: impl IntoIterator<Item = Field>) -> Self {
        self.entry.extend(fields);
        self
    }

    /// Fields read as the call ends. They may start from the register arguments that it was entered with.
    pub fn with_at_exit(mut self, fields: impl IntoIterator<Item = Field>) -> Self {
        self.exit.get_or_insert_default().extend(fields);
        self
    }

    /// Drops, in the kernel, the hits that fail a test on one of the first four arguments.
    pub fn only_if(self, condition: Condition) -> Self {
        Self { filter: Some(condition), ..self }
    }

    /// Notes the pointer in this field for [`Self::recalling`].
    pub fn remembering(self, field: Key) -> Self {
        Self { memo: Memo::Remember(field), ..self }
    }

    /// Drops, in the kernel, the hits whose argument is not a noted pointer. A hit that is kept forgets it.
    pub fn recalling(self, argument: u8) -> Self {
        Self { memo: Memo::Recall(argument), ..self }
    }
}

/// What the kernel does for a hit, which is most of its cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cost {
    Emulated,
    Stepped,
    Return,
}

#[derive(Clone, Debug)]
pub struct Site {
    pub address: Address,
    pub offset: FileOffset,
    pub cost: Cost,
    pub frame: Frame,
    pub layout: Arc<Layout>,
}

#[derive(Debug, thiserror::Error)]
enum PlaceError {
    #[error(transparent)]
    Site(#[from] SiteError),
    #[error("its fields do not fit a capture plan")]
    Plan,
}

#[derive(Debug, Default)]
pub struct Group {
    pub description: Description,
    /// In the order of the description's.
    pub sites: Vec<Site>,
    /// Functions that are not probed, or not fully, and why.
    pub missing: Vec<(String, String)>,
    /// What a user who has asked for these probes should be told.
    pub warnings: Vec<String>,
    /// The group is of use only in a process that also has probes of this library.
    pub only_beside: Option<&'static str>,
    layouts: HashMap<(Vec<Field>, Option<Condition>, Memo), Arc<Layout>>,
}

impl Group {
    pub fn new(library: &str, set: &str) -> Self {
        let description = Description { library: library.into(), set: set.into(), ..Description::default() };
        Self { description, ..Self::default() }
    }

    pub fn fact(&mut self, name: &str, value: impl Into<u64>) {
        self.description.facts.insert(name.into(), value.into());
    }

    /// Notes each of these that was found.
    pub fn offsets<const N: usize>(&mut self, offsets: [(&str, Option<u32>); N]) {
        for (name, offset) in offsets {
            if let Some(offset) = offset {
                self.fact(name, offset);
            }
        }
    }

    /// Probes the functions whose symbols start this way, or notes that there is none.
    pub fn add_starting(&mut self, binary: &Binary, prefix: &str, name: &str, spec: Spec) {
        let mut functions = binary.functions_starting(prefix);
        // A compiler's clones and pieces take other arguments.
        functions.retain(|function| !function.name.contains('.'));
        for function in &functions {
            self.add(binary, function, spec.clone().named(name));
        }
        if functions.is_empty() {
            self.miss(name, "the file has no such symbol; it may be stripped", spec.yields);
        }
    }

    /// Notes a function that is not probed, or not fully, and what is unread for that.
    pub fn miss(&mut self, name: &str, why: &str, yields: Option<Yield>) {
        self.missing.push((name.into(), why.into()));
        if let Some(what) = yields {
            self.lack(what, format!("{name} cannot be probed, as {why}"));
        }
    }

    pub fn lack(&mut self, what: Yield, why: impl Into<String>) {
        let unread = Unread::new(&self.description.library, what, why);
        self.description.unread.push(unread);
    }

    /// Probes the function of this name, and says whether the file has one.
    pub fn add_named(&mut self, binary: &Binary, symbol: &str, spec: Spec) -> bool {
        binary.function(symbol).map(|function| self.add(binary, &function, spec)).is_some()
    }

    pub fn add(&mut self, binary: &Binary, function: &Function, spec: Spec) {
        let name = spec.name.clone().unwrap_or_else(|| function.name.clone());
        let before = self.sites.len();
        let yields = spec.yields;
        let Err(error) = self.place(binary, function, &name, &spec) else { return };
        self.sites.truncate(before);
        self.description.sites.truncate(before);
        let has_entry = spec.exit.is_some() && self.place(binary, function, &name, &spec.entry_only()).is_ok();
        if has_entry {
            self.miss(&name, &format!("only its entry is probed: {error}"), None);
        } else {
            self.miss(&name, &error.to_string(), yields);
        }
    }

    fn place(&mut self, binary: &Binary, function: &Function, name: &str, spec: &Spec) -> Result<(), PlaceError> {
        let kept = arguments_of(spec.exit.as_deref().unwrap_or_default(), binary.arch());
        let mut arguments = arguments_of(&spec.entry, binary.arch()) | kept;
        if let Some(Condition { place: Place { root: Root::Argument(index), .. }, .. }) = spec.filter {
            arguments |= 1 << index;
        }
        if let Memo::Recall(index) = spec.memo {
            arguments |= 1 << index;
        }
        let entry = |return_probe| sites::entry(binary, function, EntryNeeds { arguments, return_probe });
        let number = self.sites.len() as u32;
        // The address tells this function's saved arguments from those of any that it calls.
        let (keep, restore) = match kept {
            0 => (spec.memo, Memo::None),
            _ => (Memo::Keep(function.address.0 as u32), Memo::Restore(function.address.0 as u32)),
        };
        let mut push = |site: sites::Site, edge, cost, fields: &[Field], filter, memo| {
            let layout = self.layout(binary.arch(), site.frame, fields, filter, memo).ok_or(PlaceError::Plan)?;
            let fields = fields.iter().map(|field| field.key.name.into()).collect();
            let (name, role) = (name.into(), spec.role.into());
            self.description.sites.push(SiteDescription { name, role, edge, function: number, fields });
            self.sites.push(Site { address: site.address, offset: site.offset, cost, frame: site.frame, layout });
            Ok(())
        };
        let cost = |site: sites::Site| if site.emulated { Cost::Emulated } else { Cost::Stepped };
        let (slid, filter) = (entry(false)?, spec.filter.as_ref());
        let Some(exit_fields) = &spec.exit else {
            return push(slid, Edge::Point, cost(slid), &spec.entry, filter, spec.memo);
        };
        let exits = || sites::exits(binary, function, ExitNeeds { result: !exit_fields.is_empty() });
        let exits_are_cheaper =
            || slid.emulated && exits().is_ok_and(|exits| exits.iter().all(|exit| exit.site.emulated && exit.result));
        if spec.return_probe
            && let Ok(site) = entry(true)
            && (site.emulated || !exits_are_cheaper())
        {
            push(site, Edge::EntryWithReturn, cost(site), &spec.entry, filter, keep)?;
            // On x86 the return has popped its address by the time that the probe fires.
            let frame = Frame { base: FrameBase::Sp, add: if binary.arch() == Arch::X86_64 { -8 } else { 0 } };
            return push(sites::Site { frame, ..site }, Edge::Exit, Cost::Return, exit_fields, None, restore);
        }
        let exits = exits()?;
        // Two probes on one instruction fire in no set order, and the call is too short to time anyway.
        if exits.iter().any(|exit| exit.site.address == slid.address) {
            return push(slid, Edge::Point, cost(slid), &spec.entry, filter, spec.memo);
        }
        push(slid, Edge::Entry, cost(slid), &spec.entry, filter, keep)?;
        for exit in exits {
            let fields = if exit.result { &exit_fields[..] } else { &[] };
            push(exit.site, Edge::Exit, cost(exit.site), fields, None, restore)?;
        }
        Ok(())
    }

    fn layout(
        &mut self,
        arch: Arch,
        frame: Frame,
        fields: &[Field],
        filter: Option<&Condition>,
        memo: Memo,
    ) -> Option<Arc<Layout>> {
        let mut fields = fields.to_vec();
        fields.iter_mut().flat_map(Field::places_mut).for_each(|place| resolve(place, arch, frame));
        let key = (fields, filter.cloned(), memo);
        if let Some(known) = self.layouts.get(&key) {
            return Some(known.clone());
        }
        let mut layout = Layout::compile(&key.0)?;
        let early = |index: u8| (usize::from(index) < EARLY_ARGUMENTS).then_some(index);
        if let Some(Condition { place, mode, mask }) = filter {
            let (Root::Argument(index), []) = (place.root, &place.hops[..]) else { return None };
            layout.plan.filter = Test { mask: *mask, word: early(index)?.into(), mode: *mode };
        }
        (layout.plan.memo, layout.plan.memo_word, layout.plan.memo_key) = match memo {
            Memo::None => (Plan::NO_MEMO, 0, 0),
            Memo::Remember(wanted) => {
                (Plan::REMEMBER, layout.word_of(key.0.iter().position(|field| field.key == wanted)?)?, 0)
            }
            Memo::Recall(index) => (Plan::RECALL, early(index)?, 0),
            Memo::Keep(key) => (Plan::KEEP, 0, key),
            Memo::Restore(key) => (Plan::RESTORE, 0, key),
        };
        Some(self.layouts.entry(key).or_insert(Arc::new(layout)).clone())
    }
}

/// The register arguments that the fields start from, as bits.
fn arguments_of(fields: &[Field], arch: Arch) -> u8 {
    let last = Abi::of(arch).arguments.len() as u8 - 1;
    fields.to_vec().iter_mut().flat_map(Field::places_mut).fold(0, |bits, place| match place.root {
        // A stack argument counts as the last register, which keeps the site before any store outside the new frame.
        Root::Argument(index) => bits | 1 << index.min(last) | place.element.map_or(0, |(index, _)| 1 << index),
        Root::Word(_) => bits,
    })
}

/// Says where an argument is at a site with this frame.
fn resolve(place: &mut Place, arch: Arch, frame: Frame) {
    let Root::Argument(index) = place.root else { return };
    let Some(slot) = usize::from(index).checked_sub(Abi::of(arch).arguments.len()) else {
        place.root = Root::Word(word::ARGUMENTS + index);
        return;
    };
    let return_address = if arch == Arch::X86_64 { 8 } else { 0 };
    place.root = Root::Word(if frame.base == FrameBase::Sp { word::SP } else { word::FP });
    place.hops.insert(0, (frame.add + return_address + 8 * slot as i64) as i32);
}
