//! What NCCL keeps in the host's memory of its connections: the proxy's operations, and shared memory's counters.

mod channels;
mod code;
mod layout;
mod nics;
mod progress;
mod proxy;

use std::sync::Arc;

use channels::Route;
use foldhash::HashMap;
pub use layout::{Layout, Tickets};
use nics::Nics;
pub use nics::tables as nic_tables;
pub use progress::ProgressBlock;
use proxy::ProxyEnd;

use crate::libraries::Gauge;
use crate::libraries::communicators::Identity;
use crate::target::memory::{Memory, Rounds};
use crate::target::process::Process;
use crate::target::symbolize::Module;
use crate::timeline::connections::{Connections, Medium};

/// More than an `ncclTransport` takes.
const TABLE_BYTES: u64 = 512;

/// What one process's copy of the library has, whichever communicator is read.
pub struct Transports {
    layout: Layout,
    nics: Nics,
    progress: Option<ProgressBlock>,
    /// The address of each transport's table.
    tables: Vec<(u64, Medium)>,
}

/// Reads the connections of one communicator.
pub struct Reader {
    transports: Arc<Transports>,
    identity: Identity,
    proxy: u64,
    routes: Vec<Route>,
    /// By the address of the proxy's end of a connection. `None` for one that is not the network's.
    ends: HashMap<u64, Option<ProxyEnd>>,
}

impl Transports {
    pub fn new(module: &Module) -> Option<Arc<Self>> {
        let table = |(symbol, medium)| Some((module.in_process(module.binary.data_symbol(symbol)?), medium));
        let symbols = [
            ("netTransport", Medium::Network),
            ("shmTransport", Medium::SharedMemory),
            ("p2pTransport", Medium::Hidden),
        ];
        let tables = symbols.into_iter().map(table).collect::<Option<_>>()?;
        let layout = Layout::derive(&module.binary)?;
        Some(Arc::new(Self {
            layout,
            nics: Nics::new(module),
            progress: ProgressBlock::derive(&module.binary),
            tables,
        }))
    }

    /// Splits that share resources have their parent's.
    pub fn proxy_of(&self, process: &Process, comm: u64) -> Option<u64> {
        process.peek(offset(comm, self.layout.proxy))
    }
}

impl Reader {
    pub fn new(transports: &Arc<Transports>, process: &Process, identity: Identity) -> Option<Self> {
        Some(Self {
            transports: transports.clone(),
            identity,
            proxy: transports.proxy_of(process, identity.address)?,
            routes: channels::routes(transports, process, identity),
            ends: HashMap::default(),
        })
    }

    /// With what only a job that stands still needs.
    pub fn look(mut self, process: &Process) -> Option<Connections> {
        let mut rounds = Rounds::default();
        let mut memory = rounds.begin(process);
        let mut connections = Connections::default();
        self.read(&mut memory, &mut connections)?;
        self.add_last_sends(&mut memory, &mut connections.operations);
        connections.operations.sort_by_key(|operation| operation.end);
        for operation in &mut connections.operations {
            operation.waits_for = operation.awaited();
        }
        connections.has_unseen_transfers = channels::has_unseen_transfers(&self.transports, process, self.identity);
        let counters = self.transports.progress.and_then(|block| block.read(process, self.identity.address));
        connections.device_counters = counters.unwrap_or_default();
        Some(connections)
    }
}

impl Gauge for Reader {
    fn identity(&self) -> Identity {
        self.identity
    }

    fn read(&mut self, memory: &mut Memory, into: &mut Connections) -> Option<()> {
        into.hops.clear();
        into.hops.extend(self.routes.iter().map(|route| route.read(memory)));
        into.operations.clear();
        self.add_running(memory, &mut into.operations)
    }
}

fn offset(address: u64, by: u32) -> u64 {
    address.wrapping_add(by.into())
}
