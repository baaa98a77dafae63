//! Notices at once when a probed file is written to, since its probes then lie at offsets that mean nothing.

use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::{Arc, LazyLock, Mutex, PoisonError, Weak};

use foldhash::HashMap;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

static INOTIFY: LazyLock<Option<OwnedFd>> =
    LazyLock::new(|| inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok());
/// The kernel gives all watchers of one file the same number.
static WATCHES: LazyLock<Mutex<HashMap<i32, Weak<Watch>>>> = LazyLock::new(Mutex::default);

/// Sees the writes of this host only.
#[derive(Debug)]
pub struct Watch(i32);

impl Watch {
    pub fn start(path: &Path) -> Option<Arc<Self>> {
        let number = inotify::add_watch(INOTIFY.as_ref()?, path, WatchFlags::MODIFY).ok()?;
        let mut watches = WATCHES.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(shared) = watches.get(&number).and_then(Weak::upgrade) {
            return Some(shared);
        }
        watches.retain(|_, watch| watch.strong_count() > 0);
        let watch = Arc::new(Self(number));
        watches.insert(number, Arc::downgrade(&watch));
        Some(watch)
    }

    pub fn is_among(&self, written: &Written) -> bool {
        written.0.contains(&self.0)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        if let Some(inotify) = &*INOTIFY {
            // The kernel has dropped the watch itself if its file is gone.
            let _ = inotify::remove_watch(inotify, self.0);
        }
    }
}

/// Some of the watched files.
#[derive(Default)]
pub struct Written(Vec<i32>);

/// The files that have been written to since the last call.
pub fn take() -> Written {
    let mut written = Written::default();
    let Some(inotify) = &*INOTIFY else { return written };
    let mut buffer = [MaybeUninit::uninit(); 1024];
    let mut events = inotify::Reader::new(inotify, &mut buffer);
    while let Ok(event) = events.next() {
        if event.events().contains(ReadFlags::MODIFY) {
            written.0.push(event.wd());
        }
    }
    written
}
