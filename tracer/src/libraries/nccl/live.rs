//! The communicators of a live process, found with no call to observe.

use std::sync::Arc;

use super::layout::{Layout, may_be_hash};
use super::transport::{self, Transports};
use super::{ASYNC_ERROR, COMMS, COUNTED, failure};
use crate::libraries::communicators::Identity;
use crate::libraries::{Gauge, Reader};
use crate::target::process::Process;
use crate::target::scan;
use crate::target::symbolize::Module;
use crate::timeline::snapshot::{FrameRole, Look, NativeFrame, ThreadLook};
use crate::timeline::unread::{Unread, Yield};
use crate::timeline::{AsyncError, Series, Standing};

const MAX_COMMUNICATORS: usize = 4096;
const SHARED_PROXY: &str = "communicators that share their resources are not read below the host";

struct Finder {
    file_name: String,
    layout: Layout,
    /// Where RAS keeps its array of communicators, and that array's length.
    registry: Option<(u64, u64)>,
    scanned: Option<Vec<u64>>,
    is_scan_whole: bool,
    /// What the file cannot yield, whatever the process does.
    lacks: Vec<Unread>,
    transports: Option<Arc<Transports>>,
}

pub fn reader(module: &Module) -> Option<Box<dyn Reader>> {
    if !super::is_in(&module.binary) {
        return None;
    }
    let place = |symbol| module.binary.data_symbol(symbol).map(|address| module.in_process(address));
    let registry = place("ncclComms").zip(place("nNcclComms"));
    let layout = Layout::derive(&module.binary);
    Some(Box::new(Finder {
        file_name: module.name().into(),
        lacks: super::lacks(&module.binary, &layout),
        layout,
        is_scan_whole: true,
        registry,
        scanned: None,
        transports: Transports::new(module),
    }))
}

impl Reader for Finder {
    fn read(&mut self, process: &Process, look: &mut Look) {
        // The search may have come before the job's first communicator.
        if self.scanned.as_ref().is_some_and(Vec::is_empty) && self.is_at_work(look) {
            self.scanned = None;
        }
        let mut new = self.standings(process);
        look.unread.extend(self.unread(&new, look));
        let readers = self.readers(process, &new, &mut look.notes);
        for (standing, reader) in new.iter_mut().zip(readers) {
            standing.connections = reader.and_then(|reader| reader.look(process));
        }
        // Another copy of the library may have found the same ones.
        look.members.retain(|known| new.iter().all(|comm| comm.address != known.address));
        look.members.extend(new);
    }

    fn gauges(&mut self, process: &Process) -> Vec<Box<dyn Gauge>> {
        // A search of its memory is worth its cost only once there is something to find.
        let may_find = self.scanned.is_some() || self.registered(process).is_some() || has_connected(process);
        if self.transports.is_none() || !may_find {
            return Vec::new();
        }
        let standings = self.standings(process);
        let readers = self.readers(process, &standings, &mut Vec::new());
        readers.into_iter().flatten().map(|reader| Box::new(reader) as _).collect()
    }

    fn objects_have_threads(&self) -> bool {
        true
    }
}

/// A proxy gets its operations through shared memory, as do the ranks of a node their data.
fn has_connected(process: &Process) -> bool {
    process.text("maps").is_some_and(|maps| maps.contains("/nccl-"))
}

impl Finder {
    fn unread(&self, found: &[Standing], look: &Look) -> Vec<Unread> {
        let mut unread = self.lacks.clone();
        let mut add = |what, why| unread.push(self.layout.unread(what, why));
        if !self.is_scan_whole && self.has_threads(look) {
            add(Yield::Communicators, "not all memory was searched for its communicators");
        } else if found.is_empty() && self.layout.magic.is_none() && self.has_threads(look) {
            add(Yield::Communicators, "this release does not mark its communicators, so a look cannot find them");
        } else if found.is_empty() && self.is_at_work(look) {
            add(Yield::Communicators, "its threads are at work, and no communicator passed the checks");
        }
        if self.transports.is_none() && found.iter().any(|standing| standing.size > 1) {
            add(Yield::Connections, "its connections cannot be read in this build, as in a stripped one");
        }
        unread
    }

    /// A job on gloo has NCCL loaded too, and never starts it.
    fn has_threads(&self, look: &Look) -> bool {
        look.threads.iter().flat_map(|thread| &thread.native).any(|frame| frame.module == self.file_name)
    }

    /// A communicator has a proxy's thread from shortly before it is whole until shortly after it is gone.
    fn is_at_work(&self, look: &Look) -> bool {
        let is_changing = |thread: &ThreadLook| matches!(thread.role, Some(FrameRole::Setup | FrameRole::Teardown));
        let mut frames = look.threads.iter().flat_map(|thread| &thread.native);
        let is_proxy = |frame: &NativeFrame| {
            frame.module == self.file_name && frame.function.as_deref() == Some("ncclProxyService")
        };
        frames.any(is_proxy) && !look.threads.iter().any(is_changing)
    }

    fn standings(&mut self, process: &Process) -> Vec<Standing> {
        let addresses = self.registered(process).unwrap_or_else(|| self.scan(process));
        addresses.into_iter().filter_map(|address| self.standing(process, address)).collect()
    }

    /// For each communicator, what reads its connections.
    fn readers(&self, process: &Process, all: &[Standing], notes: &mut Vec<String>) -> Vec<Option<transport::Reader>> {
        let Some(transports) = &self.transports else { return Vec::new() };
        let proxies: Vec<_> = all.iter().map(|standing| transports.proxy_of(process, standing.address)).collect();
        // A shared proxy does not say which communicator an operation is of.
        let is_shared = |proxy: &Option<u64>| proxies.iter().filter(|&other| other == proxy).count() > 1;
        if proxies.iter().any(is_shared) {
            notes.push(SHARED_PROXY.into());
        }
        let reader = |(&Standing { address, id, rank, size, .. }, proxy)| {
            let identity = Identity { library: &COMMS, address, id: Some(id), rank, size };
            (size > 1 && !is_shared(proxy)).then(|| transport::Reader::new(transports, process, identity))?
        };
        all.iter().zip(&proxies).map(reader).collect()
    }

    fn registered(&self, process: &Process) -> Option<Vec<u64>> {
        let (array, length) = self.registry?;
        let array: u64 = process.peek(array).filter(|&array| array != 0)?;
        let mut pointers = vec![0u64; (process.peek::<u32>(length)? as usize).min(MAX_COMMUNICATORS)];
        process.read_memory(array, bytemuck::cast_slice_mut(&mut pointers));
        Some(pointers)
    }

    fn scan(&mut self, process: &Process) -> Vec<u64> {
        let found = self.scanned.get_or_insert_with(|| {
            let Some((magic, _)) = self.layout.magic else { return Vec::new() };
            let (mut found, is_whole) = scan::word(process, magic);
            self.is_scan_whole = is_whole;
            found.truncate(MAX_COMMUNICATORS);
            found
        });
        found.clone()
    }

    fn standing(&self, process: &Process, address: u64) -> Option<Standing> {
        let at = |offset: u32| address.wrapping_add(offset.into());
        let is_live = |(magic, end)| [0, end].iter().all(|&offset| process.peek(at(offset)) == Some(magic));
        let identity = self.layout.identity.filter(|_| address != 0 && self.layout.magic.is_none_or(is_live))?;
        let id = process.peek(at(identity.hash?))?;
        let rank = process.peek(at(identity.rank))?;
        let size = process.peek(at(identity.size))?;
        let counts: Option<[u64; COUNTED.len()]> = self.layout.counts.and_then(|counts| process.peek(at(counts)));
        let counted = COUNTED.into_iter().zip(counts.into_iter().flatten());
        let mut series: Vec<_> = counted.map(|(kind, count)| Series::enqueued(Some(kind), count)).collect();
        series.sort_by(|a, b| a.collective.cmp(&b.collective));
        // A freed communicator has -1 in both, and one that is still being made has no hash yet.
        let is_sound = rank < size && size <= i32::MAX as u32 && may_be_hash(id);
        let library = COMMS.name.into();
        let is_unique = self.layout.has_unique_hashes();
        let device = process.peek(at(identity.device));
        let error = self.error(process, address);
        is_sound.then_some(Standing {
            library,
            id,
            is_unique,
            address,
            rank,
            size,
            series,
            device,
            error,
            ..Standing::default()
        })
    }

    fn error(&self, process: &Process, comm: u64) -> Option<AsyncError> {
        let at = |base: u64, offset: u32| base.wrapping_add(offset.into());
        let own = self.layout.error.and_then(|error| process.peek(at(comm, error)));
        let proxys =
            self.layout.proxy_error.and_then(|it| process.peek(at(process.peek(at(comm, it.proxy))?, it.error)));
        own.into_iter().chain(proxys).find_map(|code| {
            let meaning = failure(code)?.meaning.map(String::from);
            Some(AsyncError { function: ASYNC_ERROR.into(), code, meaning })
        })
    }
}
