//! Loads the programs and maps, in the best way that this kernel turns out to allow.

use std::collections::HashSet;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;

use aya::maps::{Array, Map, MapData, RingBuf};
use aya_obj::Object;
use aya_obj::generated::bpf_insn;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracer_common::{COOKIE_PLACEHOLDER, Counts, Plan, Slot};

use super::CaptureError;
use super::sys::{self, Spot};

#[cfg(target_arch = "x86_64")]
static OBJECT: &[u8] = aya::include_bytes_aligned!("objects/x86_64.o");
#[cfg(target_arch = "aarch64")]
static OBJECT: &[u8] = aya::include_bytes_aligned!("objects/aarch64.o");

/// Chooses the backend in place of the kernel's answer: `multi` or `perf`.
pub const BACKEND_VARIABLE: &str = "TRACER_ATTACH";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    /// Multi-uprobe links whose pid filter covers all threads: Linux 6.10, or 6.6 with a fix.
    Multi,
    /// Perf-event uprobes with cookies: Linux 5.15.
    Perf,
    /// Perf-event uprobes, with a small program for each site in place of a cookie.
    Stubs,
}

/// Lets aya's maps hold the shared types.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Plain<T>(pub T);

// SAFETY: `bytemuck::Pod` promises what `aya::Pod` does.
unsafe impl<T: bytemuck::Pod> aya::Pod for Plain<T> {}

pub struct Maps {
    pub events: RingBuf<MapData>,
    pub plans: Array<MapData, Plain<Plan>>,
    pub slots: Array<MapData, Plain<Slot>>,
    pub counts: Array<MapData, Plain<Counts>>,
    pub log: Option<aya_log::EbpfLogger<&'static dyn log::Log>>,
}

pub struct Programs {
    pub backend: Backend,
    runner: OwnedFd,
    empty: OwnedFd,
    stub: Vec<bpf_insn>,
    perf_source: Option<u32>,
    /// Holds the maps that no field names. A program array is emptied when its last descriptor closes.
    _rest: aya::Ebpf,
}

pub fn load(ring_bytes: u32) -> Result<(Programs, Maps), CaptureError> {
    raise_limits();
    let mut loaded = aya::EbpfLoader::new()
        .btf(None)
        .map_max_entries("EVENTS", ring_bytes)
        .load(OBJECT)
        .map_err(|error| CaptureError::at("create the eBPF maps", root_cause(&error)))?;
    let object = relocated(&loaded).map_err(|error| CaptureError::at("link the eBPF programs", error))?;
    let code = |name: &str| &object.functions[&object.programs[name].function_key()].instructions[..];
    let failed = |error| CaptureError::at("load the eBPF programs", error);

    let wanted = std::env::var(BACKEND_VARIABLE).ok().filter(|wanted| !wanted.is_empty());
    let multi = sys::load(code("empty"), sys::MULTI, &mut []).ok().filter(has_sound_multi_links);
    let (backend, runner, empty) = match (wanted.as_deref(), multi) {
        (None | Some("multi"), Some(empty)) => (Backend::Multi, explained(code("by_cookie"), sys::MULTI), empty),
        (None | Some("perf"), _) => {
            let empty = explained(code("empty"), sys::PLAIN).map_err(failed)?;
            match sys::load(code("by_cookie"), sys::PLAIN, &mut []) {
                Ok(runner) => (Backend::Perf, Ok(runner), empty),
                Err(_) => (Backend::Stubs, explained(code("by_stub"), sys::PLAIN), empty),
            }
        }
        (Some(other), _) => return Err(CaptureError::Backend(other.into())),
    };
    let runner = runner.map_err(failed)?;
    if let (Backend::Stubs, Some(Map::ProgramArray(array))) = (backend, loaded.map("RUNNERS")) {
        sys::set_tail_call(array.fd().as_fd(), runner.as_fd()).map_err(failed)?;
    }
    let log = aya_log::EbpfLogger::init(&mut loaded).ok();
    let mut take = |name| loaded.take_map(name).expect("the object has this map");
    let wrong = |error: aya::maps::MapError| CaptureError::at("open the eBPF maps", root_cause(&error));
    let maps = Maps {
        events: take("EVENTS").try_into().map_err(wrong)?,
        plans: take("PLANS").try_into().map_err(wrong)?,
        slots: take("SLOTS").try_into().map_err(wrong)?,
        counts: take("COUNTS").try_into().map_err(wrong)?,
        log,
    };
    let source = std::fs::read_to_string("/sys/bus/event_source/devices/uprobe/type");
    let perf_source = source.ok().and_then(|text| text.trim().parse().ok());
    if backend != Backend::Multi && perf_source.is_none() {
        return Err(CaptureError::NoUprobes);
    }
    Ok((Programs { backend, runner, empty, stub: code("stub").to_vec(), perf_source, _rest: loaded }, maps))
}

/// Linux 5.10 counts maps as locked memory, and each perf-event uprobe is a descriptor.
pub fn raise_limits() {
    for resource in [Resource::Memlock, Resource::Nofile] {
        let most = getrlimit(resource).maximum;
        let _ = setrlimit(resource, Rlimit { current: None, maximum: None })
            .or_else(|_| setrlimit(resource, Rlimit { current: most, maximum: most }));
    }
}

/// The object again, with its code pointing at the maps that aya has made.
fn relocated(loaded: &aya::Ebpf) -> io::Result<Object> {
    let mut object = Object::parse(OBJECT).map_err(io::Error::other)?;
    let definitions = std::mem::take(&mut object.maps);
    let maps = loaded.maps().filter_map(|(name, map)| {
        use Map::*;
        let (Array(data) | LruHashMap(data) | PerCpuArray(data) | ProgramArray(data) | RingBuf(data)) = map else {
            return None;
        };
        Some((name, data.fd().as_fd().as_raw_fd(), definitions.get(name)?))
    });
    let text_sections: HashSet<usize> = object.functions.keys().map(|&(section, _)| section).collect();
    object.relocate_maps(maps, &text_sections).map_err(io::Error::other)?;
    object.relocate_calls(&text_sections).map_err(io::Error::other)?;
    Ok(object)
}

/// A kernel with such links rejects the folder, and one whose pid filter is fixed rejects the pid before that.
fn has_sound_multi_links(empty: &OwnedFd) -> bool {
    let refusal = |pid| {
        let spot = Spot { path: Path::new("/"), pid, on_return: false };
        sys::link_many(empty.as_fd(), spot, &[(0, 0)]).err().and_then(|error| error.raw_os_error())
    };
    refusal(std::process::id()) == Some(libc::EBADF) && refusal(u32::MAX) == Some(libc::EINVAL)
}

/// Loads a program, or fails with the verifier's last words.
fn explained(code: &[bpf_insn], attach_type: u32) -> io::Result<OwnedFd> {
    sys::load(code, attach_type, &mut []).map_err(|error| {
        let mut log = vec![0; (1 << 24) - 1];
        let _ = sys::load(code, attach_type, &mut log);
        let log = String::from_utf8_lossy(&log[..memchr::memchr(0, &log).unwrap_or(0)]);
        let lines: Vec<_> = log.lines().filter(|line| !line.contains(" R10=fp0")).collect();
        match &lines[lines.len().saturating_sub(4)..] {
            [] => error,
            last => io::Error::other(format!("{error}; the verifier says: {}", last.join("; "))),
        }
    })
}

fn root_cause(error: &(dyn std::error::Error + 'static)) -> io::Error {
    let mut causes = std::iter::successors(Some(error), |error| error.source());
    let code = causes.find_map(|cause| cause.downcast_ref::<io::Error>()?.raw_os_error());
    code.map_or_else(|| io::Error::other(error.to_string()), io::Error::from_raw_os_error)
}

impl Programs {
    /// Probes these sites, each given as its offset and its cookie, and adds the links to `links`. With `empty`, the
    /// probes do nothing.
    pub fn link(&self, spot: Spot, sites: &[(u64, u64)], empty: bool, links: &mut Vec<OwnedFd>) -> io::Result<()> {
        let program = if empty { &self.empty } else { &self.runner }.as_fd();
        let source = self.perf_source.unwrap_or_default();
        if self.backend == Backend::Multi {
            links.extend((!sites.is_empty()).then(|| sys::link_many(program, spot, sites)).transpose()?);
            return Ok(());
        }
        for &(offset, cookie) in sites {
            links.push(match self.backend {
                _ if empty => sys::link_one(program, source, spot, offset, None),
                Backend::Stubs => sys::link_one(self.stub_for(cookie)?.as_fd(), source, spot, offset, None),
                _ => sys::link_one(program, source, spot, offset, Some(cookie)),
            }?);
        }
        Ok(())
    }

    fn stub_for(&self, cookie: u64) -> io::Result<OwnedFd> {
        let halves = |number: u64| [number as i32, (number >> 32) as i32];
        let mut code = self.stub.clone();
        let at = code.windows(2).position(|pair| [pair[0].imm, pair[1].imm] == halves(COOKIE_PLACEHOLDER));
        let at = at.expect("the stub loads the placeholder");
        [code[at].imm, code[at + 1].imm] = halves(cookie);
        explained(&code, sys::PLAIN)
    }
}

#[cfg(test)]
mod tests {
    use object::{Object, ObjectSection, ObjectSymbol, RelocationTarget};

    /// In eBPF those functions go a byte at a time, and the job pays for that on every hit.
    #[test]
    fn the_programs_call_no_memmove_or_memset() {
        let file = object::File::parse(super::OBJECT).unwrap();
        let mut used = Vec::new();
        for (_, relocation) in file.section_by_name("uprobe").unwrap().relocations() {
            if let RelocationTarget::Symbol(index) = relocation.target() {
                used.push(file.symbol_by_index(index).unwrap().name().unwrap());
            }
        }
        assert!(used.contains(&"EVENTS"));
        assert!(!used.iter().any(|name| name.starts_with("mem")), "{used:?}");
    }
}
