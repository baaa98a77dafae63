//! What the eBPF programs and user space share: the capture plan, and the record that running it yields.
//!
//! A record is an array of 64-bit words: a [`Header`], the argument registers, and then whatever the plan's reads
//! copy in. A read takes its address from any earlier word, so a pointer chain is one read for each link.

#![no_std]

use bytemuck::{Pod, Zeroable};

/// Attachments that can be live at once.
pub const MAX_SLOTS: u32 = 4096;
/// Distinct plans that one capture can use.
pub const MAX_PLANS: u32 = 2048;
/// Reads in one plan: one for each bit of [`Header::failed`].
pub const MAX_READS: usize = 16;
/// The most arguments that either architecture passes in registers.
pub const ARGUMENTS: usize = 8;
/// The arguments that a plan can test before it takes room in the ring.
pub const EARLY_ARGUMENTS: usize = 4;

/// The constant in the stub programs that the loader replaces with a site's cookie.
pub const COOKIE_PLACEHOLDER: u64 = 0xC00C_1E00_0BAD_F00D;

/// The start of every record, and all of a short one.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Header {
    /// `CLOCK_MONOTONIC`.
    pub time: u64,
    pub site: u32,
    pub slot: u16,
    /// Bit `i` is set if read `i` was skipped or failed.
    pub failed: u16,
    /// The thread's id in the initial pid namespace.
    pub root_tid: u32,
    /// The thread's id in its own pid namespace.
    pub inner_tid: u32,
    /// [`Counts::lost`] at this moment, which puts each loss in its place among the events.
    pub lost: u64,
    pub sp: u64,
    pub fp: u64,
    pub result: u64,
}

/// Where things are in a record, counted in words.
pub mod word {
    use core::mem::offset_of;

    use super::Header;

    pub const SP: u8 = (offset_of!(Header, sp) / 8) as u8;
    pub const FP: u8 = (offset_of!(Header, fp) / 8) as u8;
    pub const RESULT: u8 = (offset_of!(Header, result) / 8) as u8;
    pub const ARGUMENTS: u8 = (size_of::<Header>() / 8) as u8;
    pub const DATA: u8 = ARGUMENTS + super::ARGUMENTS as u8;
}

/// A size of record. The verifier wants each reservation constant, and bounds a read's place and its length apart,
/// so a record has room for the longest read at the last place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Class {
    pub last_place: usize,
    pub longest_read: usize,
}

impl Class {
    pub const SMALL: Self = Self { last_place: 192, longest_read: 64 };
    pub const MEDIUM: Self = Self { last_place: 768, longest_read: 256 };
    /// Taken in place of the plan's own class by a hit that has an array to read.
    pub const WIDE: Self = Self { last_place: 1024 + 8192, longest_read: 8192 };

    pub const fn bytes(self) -> usize {
        self.last_place + self.longest_read
    }
}

/// What a probe tells its program about itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cookie {
    pub site: u32,
    pub plan: u16,
    pub slot: u16,
}

impl Cookie {
    pub const fn pack(self) -> u64 {
        (self.site as u64) << 32 | (self.plan as u64) << 16 | self.slot as u64
    }

    pub const fn unpack(packed: u64) -> Self {
        Self { site: (packed >> 32) as u32, plan: (packed >> 16) as u16, slot: packed as u16 }
    }
}

/// One attachment: a group of probes in one process.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Slot {
    /// The process's pid namespace, or zeros for the initial one.
    pub namespace_device: u64,
    pub namespace_inode: u64,
    /// The process's id in that namespace.
    pub pid: u32,
    /// Hits yield records only while this is nonzero, so that a group's probes all start and stop at one moment.
    pub armed: u32,
}

/// The hits of one slot that yielded no record. They only ever grow.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Counts {
    /// The ring was full.
    pub lost: u64,
    /// The plan did not want them, or the slot was not armed. They cost the target a trap all the same.
    pub filtered: u64,
}

/// A condition on the low half of a word.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Test {
    pub mask: u32,
    pub word: u16,
    pub mode: u16,
}

impl Test {
    pub const ALWAYS: u16 = 0;
    pub const NEVER: u16 = 1;
    /// The value has one of the mask's bits.
    pub const ANY_BIT: u16 = 2;
    /// The mask has the bit that the value numbers.
    pub const ONE_OF: u16 = 3;

    #[inline(always)]
    pub const fn passes(&self, word: u64) -> bool {
        let value = word as u32;
        match self.mode {
            Self::ALWAYS => true,
            Self::ANY_BIT => value & self.mask != 0,
            Self::ONE_OF => value < u32::BITS && (self.mask >> value) & 1 != 0,
            _ => false,
        }
    }
}

/// One copy from the target's memory into the record. It is skipped if its base is null or its test fails.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Read {
    pub add: i32,
    /// The byte of the record where the copy starts.
    pub place: u16,
    /// For a string or an array, the most bytes to copy.
    pub length: u16,
    /// The word that holds the address.
    pub base: u8,
    pub kind: u8,
    /// The byte of the record that holds a 32-bit number: an array's count, or the index that `stride` multiplies.
    pub count_place: u16,
    /// The reads that must have succeeded, as bits.
    pub needs: u16,
    pub stride: u16,
    pub when: Test,
    /// For an array: its elements have 8 bytes if this passes, and 4 if not.
    pub wide: Test,
}

impl Read {
    pub const BLOCK: u8 = 0;
    pub const STRING: u8 = 1;
    pub const ARRAY: u8 = 2;
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Plan {
    pub class: u8,
    pub read_count: u8,
    /// What the plan does with the table that hits share.
    pub memo: u8,
    /// The argument or word that `memo` uses.
    pub memo_word: u8,
    /// Ties a [`Plan::KEEP`] to its [`Plan::RESTORE`].
    pub memo_key: u32,
    /// A test on one of the early arguments, which `word` numbers from 0.
    pub filter: Test,
    pub reads: [Read; MAX_READS],
}

impl Plan {
    /// A [`Header`] alone.
    pub const SHORT: u8 = 0;
    pub const SMALL: u8 = 1;
    pub const MEDIUM: u8 = 2;

    pub const NO_MEMO: u8 = 0;
    /// Note the pointer in a word of the record.
    pub const REMEMBER: u8 = 1;
    /// Drop the hit unless an early argument is a noted pointer, and then forget the pointer.
    pub const RECALL: u8 = 2;
    /// Save the arguments until this thread's matching `RESTORE`.
    pub const KEEP: u8 = 3;
    /// Use the saved arguments in place of the registers.
    pub const RESTORE: u8 = 4;
}
