//! Where NCCL keeps its proxy's operations and its connections, from the code that NCCL itself reads them with.
//!
//! A field that no function singles out is taken to follow its neighbour, and is then checked against a function that
//! uses it. Each step of the derivation gives `None` if its check fails.

use super::code::Code;
use super::proxy::{IN_PROGRESS, SIMPLE_PROTOCOL};
use crate::libraries::unanimous;
use crate::target::binary::Binary;
use crate::target::code::{Given, Value};

#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// In a communicator, the pointer to its proxy.
    pub proxy: u32,
    /// In the proxy, the list of running operations. That of the finished ones follows it.
    pub active: u32,
    /// In the proxy, the pointer to the network's plugin.
    pub plugin: Option<u32>,
    pub operation: OperationLayout,
    pub part: PartLayout,
    /// In the proxy's end of a connection, the pointer to its resources.
    pub resources: u32,
    pub send: ResourcesLayout,
    pub receive: ResourcesLayout,
    pub channel: ChannelLayout,
    pub connector: ConnectorLayout,
}

/// Of `ncclProxyArgs`, which starts with its parts.
#[derive(Clone, Copy, Debug)]
pub struct OperationLayout {
    pub part_count: u32,
    pub number: u32,
    /// The collective's function is in the byte after it.
    pub pattern: u32,
    pub protocol: u32,
    pub state: u32,
    pub next: u32,
}

/// Of `ncclProxySubArgs`, which starts with its connection.
#[derive(Clone, Copy, Debug)]
pub struct PartLayout {
    pub stride: u32,
    /// The number of steps follows it.
    pub channel: u32,
    /// `posted`, `received`, `flushed`, `transmitted` and `done` follow it.
    pub base: u32,
}

/// Of `sendNetResources` or `recvNetResources`.
#[derive(Clone, Copy, Debug)]
pub struct ResourcesLayout {
    /// The pointer to the device's tail comes before it, and the local rank and the peer's rank after it.
    pub rank: u32,
    pub nic: Option<u32>,
}

/// Of `ncclChannel`, which starts with its peers.
#[derive(Clone, Copy, Debug)]
pub struct ChannelLayout {
    /// In a communicator.
    pub first: u32,
    pub stride: u32,
    /// The next rank of the ring follows it.
    pub previous: u32,
    /// The three children follow it.
    pub parent: u32,
}

/// Of `ncclConnector`. A peer has two for sending and then two for receiving; the second of each is for transfers.
#[derive(Clone, Copy, Debug)]
pub struct ConnectorLayout {
    pub size: u32,
    pub transport: u32,
    /// The pointer to the head follows it.
    pub tail: u32,
}

/// Where the count lies from which a collective's operations get their number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tickets {
    /// In a communicator, the pointer to what it shares with its splits.
    pub shared: u32,
    pub count: u32,
}

impl Layout {
    pub fn derive(binary: &Binary) -> Option<Self> {
        let printer = Code::named(binary, "_Z12printProxyOp")?;
        let sender = Code::of_network(binary, "sendProxyProgress")?;
        let receiver = Code::of_network(binary, "recvProxyProgress")?;
        let (active, operation) = operation(binary, &printer, &sender)?;
        let part = part(&printer, &sender, operation)?;
        let (resources, send_rank) = send_resources(&sender)?;
        let receive_rank = receive_resources(&receiver, resources)?;
        let checked_nic = |function, offset| {
            let code = Code::of_network(binary, function)?;
            code.loads(Value::argument(0).plus(resources.into()).load(), 4).contains(&offset).then_some(offset)
        };
        let (channel, connector) = channel(binary)?;
        Some(Self {
            proxy: Code::named(binary, "_Z14ncclProxyStartP8ncclComm")?.pointers_in(Value::argument(0)).next()?,
            active,
            plugin: unanimous(sender.pointers_in(Value::argument(0))),
            operation,
            part,
            resources,
            send: ResourcesLayout { rank: send_rank, nic: checked_nic("sendProxyConnect", send_rank + 12) },
            // A receiver also has the rank of its peer's proxy.
            receive: ResourcesLayout { rank: receive_rank, nic: checked_nic("recvProxyConnect", receive_rank + 16) },
            channel,
            connector,
        })
    }

    /// An operation has room for a part on each channel.
    pub fn max_channels(&self) -> u32 {
        self.operation.part_count / self.part.stride
    }

    /// Under the names that NCCL's source has.
    pub fn offsets(&self) -> [(&'static str, Option<u32>); 22] {
        let Self { operation, part, channel, connector, .. } = self;
        [
            ("proxyState", Some(self.proxy)),
            ("proxy.active", Some(self.active)),
            ("proxy.ncclNet", self.plugin),
            ("args.nsubs", Some(operation.part_count)),
            ("args.opCount", Some(operation.number)),
            ("args.pattern", Some(operation.pattern)),
            ("args.protocol", Some(operation.protocol)),
            ("args.state", Some(operation.state)),
            ("args.next", Some(operation.next)),
            ("args.subs[1]", Some(part.stride)),
            ("sub.channelId", Some(part.channel)),
            ("sub.base", Some(part.base)),
            ("connection.transportResources", Some(self.resources)),
            ("send.tpRank", Some(self.send.rank)),
            ("send.netDev", self.send.nic),
            ("recv.tpRank", Some(self.receive.rank)),
            ("recv.netDev", self.receive.nic),
            ("channels[0].ring.prev", Some(channel.first + channel.previous)),
            ("channels[1].tree.up", Some(channel.first + channel.stride + channel.parent)),
            ("peer.send[1]", Some(connector.size)),
            ("connector.transportComm", Some(connector.transport)),
            ("connector.conn.tail", Some(connector.tail)),
        ]
    }
}

impl Tickets {
    /// Handing a plan to the proxy adds to this count, and to those of the transfers, which come before it.
    pub fn derive(binary: &Binary) -> Option<Self> {
        let code =
            Code::named(binary, "_ZL14uploadProxyOps").or_else(|| Code::named(binary, "_ZL18hostStreamPlanTask"))?;
        let shared = unanimous(code.stores().filter_map(|at| at.base().source()?.field_of(Value::argument(0))))?;
        let resources = Value::argument(0).plus(shared.into()).load();
        let count = code.stores().filter_map(|at| at.field_of(resources)).max()?;
        code.loads(resources, 8).contains(&count).then_some(Self { shared, count })
    }
}

/// Returns the proxy's list of them too.
fn operation(binary: &Binary, printer: &Code, sender: &Code) -> Option<(u32, OperationLayout)> {
    let printed = Value::argument(0);
    let pattern = unanimous(printer.loads(printed, 1))?;
    let state = unanimous(printer.compared_with(printed, IN_PROGRESS.into()))?;
    let part_count = *printer.loads(printed, 4).range(..pattern).next_back()?;
    let number = unanimous(printer.loads(printed, 8).range(part_count..pattern).copied())?;
    let protocol =
        unanimous(sender.compared_with(Value::argument(1), SIMPLE_PROTOCOL.into()).range(pattern + 2..state).copied())?;

    // The proxy's loop has each operation make progress, and then unlinks it or goes on to the next.
    let thread = Code::named(binary, "_Z17ncclProxyProgressPv")?;
    let proxy = Value::argument(0);
    let progressed = thread.indirect_calls().filter(|arguments| arguments[0] == proxy);
    let active = unanimous(progressed.filter_map(|arguments| arguments[1].source()?.field_of(proxy)))?;
    let first = proxy.plus(active.into()).load();
    let pointers = thread.loads(first, 8);
    let next = pointers.range(state..).copied().find(|offset| pointers.contains(&(offset + 8)))?;
    let has_free_list = thread.loads(proxy, 8).contains(&(active + 8));
    let is_sound = has_free_list && thread.loads(first, 4).contains(&state);
    is_sound.then_some((active, OperationLayout { part_count, number, pattern, protocol, state, next }))
}

fn part(printer: &Code, sender: &Code, operation: OperationLayout) -> Option<PartLayout> {
    let counters = printer.loads(Value::argument(0), 8);
    let numbers = printer.loads(Value::argument(0), 4);
    let channel = *numbers.first()?;
    let posted = *counters.first()?;
    let base = posted.checked_sub(8)?;
    let done = posted + 32;
    let stride = numbers.range(done..).next()? - channel;
    let has_counters = counters.range(..stride).copied().eq([posted, posted + 8, posted + 24, done]);
    let is_array = done < stride && operation.part_count.checked_sub(8)?.is_multiple_of(stride);
    let has_steps = numbers.contains(&(channel + 4)) && channel + 8 <= base;
    let is_sound = has_counters && is_array && has_steps && sender.loads(Value::argument(1), 8).contains(&base);
    is_sound.then_some(PartLayout { stride, channel, base })
}

/// A send is tagged with its sender's rank. Returns where a connection has its resources, and where those have that.
fn send_resources(sender: &Code) -> Option<(u32, u32)> {
    let connection = Value::argument(1).load();
    let (resources, rank) = unanimous(sender.indirect_calls().filter_map(|arguments| {
        // The network's own handle comes three pointers before it.
        let tag = arguments[3].source().filter(|tag| arguments[0] == tag.plus(-24).load())?;
        Some((tag.base().source()?.field_of(connection)?, tag.field_of(tag.base())?))
    }))?;
    let tail = connection.plus(resources.into()).load().plus(i64::from(rank) - 8).load();
    sender.loads(tail, 8).contains(&0).then_some((resources, rank))
}

/// A receiver follows the pointer to the device's head, which comes before that to its tail. Returns where its rank is.
fn receive_resources(receiver: &Code, resources: u32) -> Option<u32> {
    let resources = Value::argument(1).load().plus(resources.into()).load();
    let is_followed = |&offset: &u32| receiver.loads(resources.plus(offset.into()).load(), 8).contains(&0);
    let rank = unanimous(receiver.loads(resources, 8).into_iter().filter(is_followed))? + 16;
    receiver.loads(resources, 4).contains(&(rank + 8)).then_some(rank)
}

fn channel(binary: &Binary) -> Option<(ChannelLayout, ConnectorLayout)> {
    const CHANNEL: u8 = 1;
    const CONNECTOR: u8 = 6;
    let comm = Value::argument(0);
    let connect = |channel, connector| {
        let given = Given { numbers: &[(CHANNEL, channel), (CONNECTOR, connector)], zeroed: None };
        Code::given(binary, "_Z23ncclTransportP2pConnect", given)
    };
    let on_first = connect(0, 0)?;
    let on_second = connect(1, 1)?;
    let first = unanimous(&on_first.loads(comm, 8) - &on_second.loads(comm, 8))?;
    let stride = unanimous(&on_second.loads(comm, 8) - &on_first.loads(comm, 8))?.checked_sub(first)?;
    // It asks of a peer's connectors for sending and for receiving whether they are connected.
    let size = *on_second.loads_from_elements(4).range(1..).next()?;
    if !on_first.loads_from_elements(4).contains(&(2 * size)) {
        return None;
    }

    // The ranks that a collective is handed to the proxy for: those of the ring, and then those of the tree.
    let saver = Code::given(binary, "_Z15ncclProxySaveOp", Given { numbers: &[], zeroed: Some(1) })?;
    let ranks = saver.loads(comm.plus(first.into()), 4);
    let mut pairs = ranks.range(..stride).copied().filter(|offset| ranks.contains(&(offset + 4)));
    let channel = ChannelLayout { first, stride, previous: pairs.next()?, parent: pairs.next()? };

    // A connector has its transport, that one's resources, a buffer and a handle for each protocol, and the tail.
    let shared_memory = Code::named(binary, "_ZL14shmSendConnect")?;
    let connector = Value::argument(4);
    let resources = *shared_memory.loads(connector, 8).first()?;
    let tail = resources + 56;
    let is_set = shared_memory.stores().any(|at| at.field_of(connector) == Some(tail));
    (is_set && tail < size).then_some((channel, ConnectorLayout { size, transport: resources.checked_sub(8)?, tail }))
}
