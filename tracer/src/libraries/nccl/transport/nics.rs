//! The names of the network devices that NCCL's own two plugins know.

use std::sync::Arc;

use super::code::Code;
use crate::libraries::unanimous;
use crate::target::binary::{Address, Binary};
use crate::target::code::{Action, Given, Value};
use crate::target::process::Process;
use crate::target::symbolize::Module;

/// Each plugin's name, and the function that describes one of its devices.
const PLUGINS: [(&str, &str); 2] = [("Socket", "_Z26ncclNetSocketGetProperties"), ("IB", "_Z19ncclIbGetProperties")];
const MAX_DEVICES: u32 = 128;
const MAX_NAME_BYTES: usize = 128;

/// Where a plugin keeps the name of each of its devices.
#[derive(Clone, Copy, Debug)]
pub struct Table {
    pub plugin: &'static str,
    /// The slot that points to the table, where the code does not have its address.
    slot: Option<Address>,
    /// Of the first name: its address, or its offset in the table.
    first: i64,
    pub stride: u32,
}

pub fn tables(binary: &Binary) -> Vec<Table> {
    PLUGINS.into_iter().filter_map(|(plugin, function)| table(binary, plugin, function)).collect()
}

/// A description starts with a pointer to the name.
fn table(binary: &Binary, plugin: &'static str, function: &str) -> Option<Table> {
    let name = |device| {
        let Code(actions) = Code::given(binary, function, Given { numbers: &[(0, device)], zeroed: None })?;
        unanimous(actions.into_iter().filter_map(|action| match action {
            Action::Store { at, value, width: 8 } if at == Value::argument(1) => Some(value),
            _ => None,
        }))
    };
    let first = name(0)?;
    let stride = name(1)?.field_of(first).filter(|&stride| stride > 0)?;
    let slot = match first.base().source() {
        Some(slot) => Some(Address(slot.as_constant()?)),
        None => first.as_constant().map(|_| None)?,
    };
    Some(Table { plugin, slot, first: first.distance_from(first.base())?, stride })
}

/// The tables of one process.
pub struct Nics(Vec<(Table, u64)>);

impl Nics {
    pub fn new(module: &Module) -> Self {
        Self(tables(&module.binary).into_iter().map(|table| (table, module.bias)).collect())
    }

    /// `plugin` is the address of the plugin in use. Of another's device, only the number is known.
    pub fn name(&self, process: &Process, plugin: u64, device: u32) -> Option<Arc<str>> {
        let plugin = process.peek_text(process.peek(plugin)?, MAX_NAME_BYTES).filter(|_| device < MAX_DEVICES)?;
        let Some(&(table, bias)) = self.0.iter().find(|(table, _)| table.plugin == plugin) else {
            return Some(format!("{plugin} device {device}").into());
        };
        let start = match table.slot {
            Some(slot) => process.peek(bias.wrapping_add(slot.0))?,
            None => bias,
        };
        let address = start.wrapping_add_signed(table.first).wrapping_add(u64::from(table.stride) * u64::from(device));
        process.peek_text(address, MAX_NAME_BYTES).filter(|name| !name.is_empty()).map(Arc::from)
    }
}
