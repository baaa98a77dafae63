//! Questions about what one of NCCL's functions does with a structure.

use std::collections::BTreeSet;

use super::TABLE_BYTES;
use crate::target::binary::{Binary, Function};
use crate::target::code::{Action, Callee, Given, Value, first_actions};

/// What one function does.
pub struct Code(pub Vec<Action>);

impl Code {
    pub fn named(binary: &Binary, prefix: &str) -> Option<Self> {
        Self::given(binary, prefix, Given::default())
    }

    pub fn given(binary: &Binary, prefix: &str, given: Given) -> Option<Self> {
        let function = binary.functions_starting(prefix).into_iter().find(|function| !function.is_cold_twin())?;
        Some(Self(first_actions(binary, &function, given)))
    }

    /// Several transports have a function of this name, and the network's is the one in its table.
    pub fn of_network(binary: &Binary, name: &str) -> Option<Self> {
        let table = binary.data_symbol("netTransport")?;
        let namesakes = binary.functions_starting(&format!("_ZL{}{name}", name.len()));
        let entries = binary.pointers().filter(|(place, _)| (table..table.plus(TABLE_BYTES)).contains(place));
        let named = |address| namesakes.iter().find(|function: &&Function| function.address == address);
        let (_, function) = entries.filter_map(|(place, to)| Some((place, named(to)?))).min_by_key(|entry| entry.0)?;
        Some(Self(first_actions(binary, function, Given::default())))
    }

    fn loaded(&self) -> impl Iterator<Item = (Value, u8)> {
        self.0.iter().filter_map(|action| match *action {
            Action::Load { at, width } => Some((at, width)),
            _ => None,
        })
    }

    /// The offsets of the fields of this width that it reads of a structure.
    pub fn loads(&self, structure: Value, width: u8) -> BTreeSet<u32> {
        self.loaded().filter(|load| load.1 == width).filter_map(|(at, _)| at.field_of(structure)).collect()
    }

    /// The same, of structures that it finds in an array.
    pub fn loads_from_elements(&self, width: u8) -> BTreeSet<u32> {
        let of_elements = self.loaded().filter(|&(at, own)| own == width && at.is_opaque());
        of_elements.filter_map(|(at, _)| at.field_of(at.base())).collect()
    }

    /// The offsets of the pointers in a structure that it follows, in the order in which it does.
    pub fn pointers_in(&self, structure: Value) -> impl Iterator<Item = u32> {
        self.loaded().filter_map(move |(at, _)| at.base().source()?.field_of(structure))
    }

    pub fn stores(&self) -> impl Iterator<Item = Value> {
        self.0.iter().filter_map(|action| match *action {
            Action::Store { at, .. } => Some(at),
            _ => None,
        })
    }

    /// The offsets of the fields of a structure that it compares with this number.
    pub fn compared_with(&self, structure: Value, number: u64) -> BTreeSet<u32> {
        let fields = self.0.iter().filter_map(|action| match *action {
            Action::Compare(field, other) if other == Value::constant(number) => field.source()?.field_of(structure),
            _ => None,
        });
        fields.collect()
    }

    /// The first arguments of each call through a pointer.
    pub fn indirect_calls(&self) -> impl Iterator<Item = [Value; 4]> {
        self.0.iter().filter_map(|action| match *action {
            Action::Call { callee: Callee::Indirect, arguments, .. } => Some(arguments),
            _ => None,
        })
    }
}
