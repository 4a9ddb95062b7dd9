//! Finding loop devices, which use a file without locking it. These calls block.
#![allow(unsafe_code)]

use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::lock;

/// A file or a device, under any name.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Storage {
    File { file_system: u64, inode: u64 },
    Device(u64),
}

impl From<&Metadata> for Storage {
    fn from(metadata: &Metadata) -> Self {
        match metadata.file_type().is_block_device() {
            true => Self::Device(metadata.rdev()),
            false => Self::File {
                file_system: metadata.dev(),
                inode: metadata.ino(),
            },
        }
    }
}

/// A loop device that is attached.
struct Loop {
    node: PathBuf,
    /// Its folder in sysfs.
    folder: PathBuf,
    backing_path: PathBuf,
    backing: Storage,
    /// Of the backing storage.
    bytes: Range<u64>,
}

impl Loop {
    /// `None` if its name has gone, or may not be read.
    fn open_backing(&self) -> Option<File> {
        let is_same = |found: Metadata| Storage::from(&found) == self.backing;
        // The first look keeps us from opening a pipe, and the second from a race.
        let is_there = fs::metadata(&self.backing_path).is_ok_and(is_same);
        let file = is_there.then(|| File::open(&self.backing_path))?.ok()?;
        file.metadata().is_ok_and(is_same).then_some(file)
    }
}

/// For a loop device or a partition of one, the file that it shows, and the size that file needs.
pub(super) fn file_behind(device: &File) -> io::Result<Option<(File, u64)>> {
    let folder = folder_of(Storage::from(&device.metadata()?));
    let own = folder.and_then(|folder| folder.ancestors().take(2).find_map(describe));
    let own = own.filter(|own| matches!(own.backing, Storage::File { .. }));
    Ok(own.and_then(|own| Some((own.open_backing()?, own.bytes.end))))
}

/// Refuses to write to what a loop device also shows, since the kernel may have that mounted.
pub(super) fn check_unattached(file: &File) -> io::Result<()> {
    let ours = Storage::from(&file.metadata()?);
    let entries = fs::read_dir("/sys/block").into_iter().flatten().flatten();
    let loops = Vec::from_iter(entries.filter_map(|entry| describe(&entry.path())));
    let our_folder = folder_of(ours);
    // We may be a loop device ourselves, or a partition of one.
    let is_us = |it: &&Loop| {
        our_folder
            .as_ref()
            .is_some_and(|at| at.starts_with(&it.folder))
    };
    let own_loop = loops.iter().find(is_us);
    let is_rival = |other: &&Loop| {
        let are_nested = match (&our_folder, folder_of(other.backing)) {
            (Some(ours), Some(theirs)) => ours.starts_with(&theirs) || theirs.starts_with(ours),
            _ => false,
        };
        let shares_backing = own_loop.is_some_and(|own| {
            own.folder != other.folder
                && own.backing == other.backing
                && own.bytes.start < other.bytes.end
                && other.bytes.start < own.bytes.end
        });
        other.backing == ours || are_nested || shares_backing
    };
    if let Some(rival) = loops.iter().find(is_rival) {
        let node = rival.node.display();
        let message = format!(
            "its data is attached to {node}, which may be mounted; unmount that and detach it with \
             `losetup -d {node}`, or use it read-only"
        );
        return Err(io::Error::new(io::ErrorKind::ResourceBusy, message));
    }
    own_loop.map_or(Ok(()), check_unclaimed)
}

/// The file behind a loop device may have been attached while a server had it.
fn check_unclaimed(own: &Loop) -> io::Result<()> {
    if let Some(backing) = own.open_backing()
        && let Err(error) = lock::claim(&backing, false)
        && error.kind() == io::ErrorKind::ResourceBusy
    {
        let message = format!("it shows {}, and {error}", own.backing_path.display());
        return Err(io::Error::new(error.kind(), message));
    }
    Ok(())
}

/// A partition's folder is inside its disk's.
fn folder_of(storage: Storage) -> Option<PathBuf> {
    let Storage::Device(number) = storage else {
        return None;
    };
    let (major, minor) = (rustix::fs::major(number), rustix::fs::minor(number));
    fs::canonicalize(format!("/sys/dev/block/{major}:{minor}")).ok()
}

fn describe(folder: &Path) -> Option<Loop> {
    let name = fs::read(folder.join("loop/backing_file")).ok()?;
    let backing_path = PathBuf::from(OsStr::from_bytes(name.strip_suffix(b"\n")?));
    let node = Path::new("/dev").join(folder.file_name()?);
    let number = |name: &str| -> Option<u64> {
        let text = fs::read_to_string(folder.join(name)).ok()?;
        text.trim().parse().ok()
    };
    let start = number("loop/offset")?;
    // Anyone may read the path, but it is wrong if that name has gone or is another container's.
    let by_path = || Some(Storage::from(&fs::metadata(&backing_path).ok()?));
    Some(Loop {
        backing: ask_for_backing(&node).or_else(by_path)?,
        bytes: start..start.saturating_add(number("size")?.saturating_mul(512)),
        folder: fs::canonicalize(folder).ok()?,
        node,
        backing_path,
    })
}

/// It takes the right to read the loop device.
fn ask_for_backing(node: &Path) -> Option<Storage> {
    const LOOP_GET_STATUS64: libc::Ioctl = 0x4C05;
    let (device, mut status) = (File::open(node).ok()?, [0u64; 29]);
    // SAFETY: the request writes one `loop_info64`, which has the array's 232 bytes.
    let outcome = unsafe { libc::ioctl(device.as_raw_fd(), LOOP_GET_STATUS64, &mut status) };
    let [file_system, inode, number, ..] = status;
    (outcome == 0).then_some(match number {
        0 => Storage::File { file_system, inode },
        _ => Storage::Device(number),
    })
}
