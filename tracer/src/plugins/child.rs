//! The process that loads one plugin and drives it. Whatever the plugin does stays here.

use std::ffi::{CStr, c_char, c_int};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::path::Path;

use super::Message;
use super::abi::{self, Handle, Method, Structure};
use crate::recording::{PluginDevice, PluginEvent, PluginFlow, PluginResource, PluginTrace};

const BATCH_EVENTS: usize = 1024;
const MAX_TEXT_BYTES: usize = 4096;
const REFUSED: c_int = -1;

struct Collector {
    trace: PluginTrace,
    parent: File,
    /// The last event was refused, so what follows is not about the one before it.
    has_refused: bool,
}

impl Collector {
    fn send(&mut self, message: &Message) {
        // With the parent gone there is no one to tell.
        let _ = writeln!(self.parent, "{}", serde_json::to_string(message).unwrap_or_default());
    }

    fn flush(&mut self) {
        let next = PluginTrace { plugin: self.trace.plugin.clone(), ..PluginTrace::default() };
        let batch = std::mem::replace(&mut self.trace, next);
        self.send(&Message::Trace(batch));
    }

    fn last(&mut self) -> Option<&mut PluginEvent> {
        self.trace.events.last_mut().filter(|_| !self.has_refused)
    }
}

/// Starts when a byte comes on stdin, and stops when stdin closes. Messages go to what was stdout.
pub fn serve(library: &Path) -> io::Result<()> {
    let parent = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    // What the plugin prints must not pass for a message.
    rustix::stdio::dup2_stdout(io::stderr())?;
    let mut collector = Collector { trace: PluginTrace::default(), parent, has_refused: false };
    let outcome = drive(library, &mut collector);
    collector.send(&outcome.map_or_else(Message::Failed, |()| Message::Done));
    Ok(())
}

fn call<T>(name: &str, method: Method<T>, parameters: &mut T) -> Result<(), String> {
    // SAFETY: the plugin has promised this signature, and the parameters outlive the call.
    match unsafe { method.ok_or(format!("it has no {name}"))?(parameters) } {
        0 => Ok(()),
        code => Err(format!("its {name} returned {code}")),
    }
}

fn drive(path: &Path, collector: &mut Collector) -> Result<(), String> {
    let mut profilers = Vec::new();
    for interface in register(path)? {
        let mut enabled: Vec<c_int> = (1..abi::EVENT_TYPES.len() as c_int).collect();
        let (size, profiler, enabled_length) = (abi::Create::SIZE, std::ptr::null_mut(), enabled.len());
        let mut create = abi::Create { size, profiler, enabled: enabled.as_mut_ptr(), enabled_length };
        call("profilerCreate", interface.create, &mut create)?;
        let (mut name, mut supported) = ([0u8; 256], [0; abi::EVENT_TYPES.len()]);
        let mut query = abi::Query {
            size: abi::Query::SIZE,
            profiler: create.profiler,
            name: name.as_mut_ptr().cast(),
            name_length: name.len() - 1,
            supported: supported.as_mut_ptr(),
            supported_length: supported.len(),
        };
        call("profilerQuery", interface.query, &mut query)?;
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
        profilers.push((interface, abi::Plain { size: abi::Plain::SIZE, profiler: create.profiler }, name));
    }
    collector.send(&Message::Ready);
    io::stdin().read_exact(&mut [0]).map_err(|_| "the capture did not start")?;
    profilers.iter_mut().try_for_each(|(interface, plain, _)| call("profilerStart", interface.start, plain))?;
    collector.send(&Message::Ready);
    let _ = io::copy(&mut io::stdin(), &mut io::sink());
    profilers.iter_mut().try_for_each(|(interface, plain, _)| call("profilerStop", interface.stop, plain))?;
    for (interface, mut plain, name) in profilers {
        collector.trace.plugin = name;
        let builder = builder(collector);
        let mut process =
            abi::ProcessEvents { size: abi::ProcessEvents::SIZE, profiler: plain.profiler, builder: &builder };
        let processed = call("profilerProcessEvents", interface.process, &mut process);
        collector.flush();
        processed.and_then(|()| call("profilerDestroy", interface.destroy, &mut plain))?;
    }
    Ok(())
}

fn register(path: &Path) -> Result<Vec<abi::Interface>, String> {
    unsafe extern "C" fn add(handle: Handle, interface: *const abi::Interface) -> c_int {
        // SAFETY: the handle is the vector below, and the ABI makes the plugin's promise.
        let (found, interface) = unsafe { (&mut *handle.cast::<Vec<Option<abi::Interface>>>(), abi::read(interface)) };
        found.push(interface);
        if interface.is_some() { 0 } else { REFUSED }
    }
    let mut found: Vec<Option<abi::Interface>> = Vec::new();
    let registry = abi::Registry { size: abi::Registry::SIZE, handle: (&raw mut found).cast(), register: Some(add) };
    // SAFETY: the user has chosen to run this library, and this process holds nothing else. It is never unloaded.
    let code = unsafe {
        let library = libloading::Library::new(path).map_err(|error| format!("{:#}", anyhow::Error::new(error)))?;
        let library = Box::leak(Box::new(library));
        library.get::<abi::Register>(abi::ENTRY_POINT).map_err(|_| "it has no KinetoPlugin_register")?(&registry)
    };
    match found.into_iter().collect::<Option<Vec<_>>>() {
        None => Err("it was built for an older plugin ABI, whose structures are too small".into()),
        Some(_) if code != 0 => Err(format!("its KinetoPlugin_register returned {code}")),
        Some(found) if found.is_empty() => Err("it registered no profiler".into()),
        Some(found) => Ok(found),
    }
}

/// # Safety
///
/// `text` is null or ends in a NUL.
unsafe fn text(text: *const c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    let bytes = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_bytes())?;
    Some(String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_TEXT_BYTES)]).into())
}

fn builder(collector: &mut Collector) -> abi::Builder {
    macro_rules! callback {
        (|$collector:ident, $($name:ident: $kind:ty),*| $body:expr) => {{
            unsafe extern "C" fn callback(handle: Handle, $($name: *const $kind),*) -> c_int {
                // SAFETY: the handle is the collector, which waits for the plugin's call to return, and the ABI makes
                // the promises for the plugin's pointers.
                let done: Option<()> = (|| unsafe {
                    let $collector = &mut *handle.cast::<Collector>();
                    $body
                })();
                done.map_or(REFUSED, |()| 0)
            }
            Some(callback)
        }};
    }
    abi::Builder {
        size: abi::Builder::SIZE,
        handle: std::ptr::from_mut(collector).cast(),
        add_event: callback!(|collector, event: abi::Event| {
            if collector.trace.events.len() >= BATCH_EVENTS {
                collector.flush();
            }
            collector.has_refused = true;
            let event = abi::read(event).filter(|event| event.kind > 0)?;
            collector.trace.events.push(PluginEvent {
                category: (*abi::EVENT_TYPES.get(event.kind as usize)?).into(),
                start_unix_nanos: event.start,
                end_unix_nanos: event.end,
                id: event.id,
                device: event.device.into(),
                resource: event.resource.into(),
                ..PluginEvent::default()
            });
            collector.has_refused = false;
            Some(())
        }),
        set_name: callback!(|collector, name: c_char| {
            collector.last()?.name = text(name)?;
            Some(())
        }),
        set_flow: callback!(|collector, flow: abi::Flow| {
            let flow = abi::read(flow).filter(|flow| flow.kind > 0)?;
            let category = (*abi::FLOW_TYPES.get(flow.kind as usize)?).into();
            collector.last()?.flow = Some(PluginFlow { category, id: flow.id, starts: flow.starts != 0 });
            Some(())
        }),
        add_metadata: callback!(|collector, key: c_char, value: c_char| {
            collector.last()?.metadata.push((text(key)?, text(value)?));
            Some(())
        }),
        add_device: callback!(|collector, device: abi::Device| {
            let abi::Device { id, order, name, label, .. } = abi::read(device)?;
            let (name, label) = (text(name).unwrap_or_default(), text(label).unwrap_or_default());
            collector.trace.devices.push(PluginDevice { id, order, name, label });
            Some(())
        }),
        add_resource: callback!(|collector, resource: abi::Resource| {
            let abi::Resource { device, id, order, name, .. } = abi::read(resource)?;
            let (device, id, order) = (device.into(), id.into(), order.into());
            collector.trace.resources.push(PluginResource { device, id, order, name: text(name).unwrap_or_default() });
            Some(())
        }),
    }
}
