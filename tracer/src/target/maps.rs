//! `/proc/PID/maps`, parsed as bytes, since a path may hold any.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::binary::FileOffset;

/// A file, by the numbers that the kernel shows for a mapping of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Inode {
    pub device: u64,
    pub number: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Region {
    pub range: Range<u64>,
    pub writable: bool,
    pub executable: bool,
    pub private: bool,
    pub offset: u64,
    /// `None` for anonymous memory.
    pub inode: Option<Inode>,
    /// To show, never to open: it is the target's own view, and the file may be gone or replaced.
    pub path: PathBuf,
}

/// A file that has code mapped, with all its regions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MappedFile {
    pub inode: Inode,
    pub path: PathBuf,
    pub regions: Vec<Region>,
}

/// Tells one load of a file from the next, unless that has the same size and place.
pub type Load = (Inode, Range<u64>);

impl MappedFile {
    pub fn load(&self) -> Load {
        let code = self.regions.iter().find(|region| region.executable);
        (self.inode, code.map(|region| region.range.clone()).unwrap_or_default())
    }

    pub fn holds(&self, address: u64) -> bool {
        self.regions.iter().any(|region| region.range.contains(&address))
    }

    /// Where the process has this byte of the file's code.
    pub fn code_address(&self, offset: FileOffset) -> Option<u64> {
        self.regions.iter().filter(|region| region.executable).find_map(|region| {
            region.range.start.checked_add(offset.0.checked_sub(region.offset)?).filter(|at| region.range.contains(at))
        })
    }
}

pub fn parse(text: &[u8]) -> Vec<Region> {
    text.split(|&byte| byte == b'\n').filter_map(region).collect()
}

fn region(line: &[u8]) -> Option<Region> {
    let mut columns = line.splitn(6, |&byte| byte == b' ');
    let mut word = || str::from_utf8(columns.next()?).ok();
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let ((start, end), modes, offset) = (word()?.split_once('-')?, word()?, word()?);
    let ((major, minor), number) = (word()?.split_once(':')?, word()?.parse().ok()?);
    let path = columns.next().unwrap_or_default().trim_ascii_start();
    let device = rustix::fs::makedev(hex(major)? as u32, hex(minor)? as u32);
    Some(Region {
        range: hex(start)?..hex(end)?,
        writable: modes.contains('w'),
        executable: modes.contains('x'),
        private: modes.contains('p'),
        offset: hex(offset)?,
        inode: (number != 0).then_some(Inode { device, number }),
        path: OsStr::from_bytes(path.strip_suffix(b" (deleted)").unwrap_or(path)).into(),
    })
}

/// In order of address.
pub fn files_with_code(regions: &[Region]) -> Vec<MappedFile> {
    let mut places = foldhash::HashMap::default();
    let mut files = Vec::new();
    for region in regions {
        let Some(inode) = region.inode else { continue };
        let place = *places.entry(inode).or_insert_with(|| {
            files.push(MappedFile { inode, path: region.path.clone(), regions: Vec::new() });
            files.len() - 1
        });
        files[place].regions.push(region.clone());
    }
    files.retain(|file| file.regions.iter().any(|region| region.executable));
    files
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAPS: &[u8] = b"\
00400000-00401000 r--p 00000000 fe:00 131 /opt/my job/caf\xe9 (deleted)
00401000-00403000 r-xp 00001000 fe:00 131                        /opt/my job/caf\xe9 (deleted)
01c6a000-01c8b000 rw-p 00000000 00:00 0                          [heap]
7f0000000000-7f0000200000 rw-s 00000000 00:05 412                /dev/nvidiactl
7f0000200000-7f0000201000 rw-p 00000000 00:00 0 
";

    #[test]
    fn odd_paths_are_kept_and_only_files_with_code_count() {
        let regions = parse(MAPS);
        assert_eq!(regions.len(), 5);
        let [file] = &files_with_code(&regions)[..] else { panic!("one file has code") };
        assert_eq!(file.path.as_os_str().as_bytes(), b"/opt/my job/caf\xe9");
        assert_eq!(file.code_address(FileOffset(0x1234)), Some(0x40_1234));
        assert_eq!(file.code_address(FileOffset(0x234)), None);
    }
}
