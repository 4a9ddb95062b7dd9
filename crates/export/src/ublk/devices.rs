//! Making the kernel's devices, finding those that dead servers have left, and removing them.
//!
//! A device's label tells a later server, of any release, whose it is. The top 16 bits are `OURS`, and the
//! rest come from the id of the `BlockDevice`.

use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use rmi_block::block::{DeviceId, Durability, Info};
use rmi_io::raw::off_reactor;

use super::abi::{self, DeviceInfo, Geometry, attribute, state};
use super::control::Control;
use crate::engine::{Export, PIECE, could_not, invalid};

const OURS: u64 = 0x726d;
/// The kernel takes a moment to notice that a server has died.
const DEATH_NOTICED_WITHIN: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_millis(20);

/// A device that is waiting for its queues.
pub(super) struct Claimed {
    pub(super) device: DeviceInfo,
    pub(super) is_recovery: bool,
}

fn label_of(id: DeviceId) -> u64 {
    OURS << 48 | u128::from_be_bytes(id.derive("ublk").to_bytes()) as u64 & ((1 << 48) - 1)
}

pub(super) fn path_of(number: u32) -> PathBuf {
    format!("/dev/ublkb{number}").into()
}

fn geometry_of(info: &Info) -> Geometry {
    const MOST_CLEARED: u32 = (1 << 30) / Export::SECTOR;
    let (least, best) = (
        info.block_size.ilog2() as u8,
        info.preferred_block_size.ilog2() as u8,
    );
    let (parts, changes) = if info.read_only {
        (0b01, attribute::READ_ONLY)
    } else {
        (0b11, attribute::HAS_CACHE | attribute::HAS_FUA)
    };
    Geometry {
        parts,
        attributes: changes,
        size_shifts: [least, best, best, best],
        most_sectors: PIECE as u32 / Export::SECTOR,
        sectors: info.size / u64::from(Export::SECTOR),
        discard_granularity: info.preferred_block_size,
        most_discard_sectors: MOST_CLEARED,
        most_zeroes_sectors: MOST_CLEARED,
        most_discard_ranges: 1,
        ..Geometry::default()
    }
}

/// The devices that servers of `rmi` have made.
fn ours(control: &mut Control) -> io::Result<Vec<DeviceInfo>> {
    let mut found = Vec::new();
    for entry in fs::read_dir("/sys/class/ublk-char")
        .map_err(|error| could_not("list /sys/class/ublk-char", error))?
    {
        let name = entry?.file_name();
        if let Some(number) = name
            .to_str()
            .and_then(|name| name.strip_prefix("ublkc")?.parse().ok())
        {
            found.extend(
                control
                    .info(number)?
                    .filter(|device| device.label >> 48 == OURS),
            );
        }
    }
    found.sort_by_key(|device| device.number);
    Ok(found)
}

/// Finds the device that a dead server of `info` has left, or else makes one. Blocks.
pub(super) fn claim(
    control: &mut Control,
    info: &Info,
    queues: u16,
    depth: u16,
) -> io::Result<Claimed> {
    // Nothing can use what is left of a disk that could not be recovered.
    for device in ours(control)?
        .iter()
        .filter(|it| it.state == state::DEAD && it.server_pid == -1)
    {
        drop(control.delete_at_once(device.number));
    }
    // A new server of a disk in memory has none of the data.
    let is_recoverable = info.durability != Durability::Volatile;
    if is_recoverable && let Some(device) = find_abandoned(control, info)? {
        return Ok(Claimed {
            device,
            is_recovery: true,
        });
    }
    let device = control.add(DeviceInfo {
        queues,
        depth,
        longest_request: PIECE as u32,
        number: u32::MAX,
        server_pid: std::process::id() as i32,
        flags: abi::ENCODED_COMMANDS | if is_recoverable { abi::RECOVERABLE } else { 0 },
        label: label_of(info.id),
        ..DeviceInfo::default()
    })?;
    let described = control.set_geometry(device.number, geometry_of(info));
    described.inspect_err(|_| drop(control.delete(device.number)))?;
    Ok(Claimed {
        device,
        is_recovery: false,
    })
}

fn find_abandoned(control: &mut Control, info: &Info) -> io::Result<Option<DeviceInfo>> {
    let deadline = Instant::now() + DEATH_NOTICED_WITHIN;
    loop {
        let mut same = ours(control)?;
        same.retain(|it| it.label == label_of(info.id) && it.state != state::DEAD);
        let Some(device) = same
            .iter()
            .find(|it| it.state == state::QUIESCED)
            .or(same.first())
        else {
            return Ok(None);
        };
        let path = path_of(device.number);
        let path = path.display();
        if device.state == state::QUIESCED {
            let shape = |it: Geometry| {
                (
                    it.sectors,
                    it.size_shifts[0],
                    it.attributes & attribute::READ_ONLY,
                )
            };
            if shape(control.geometry(device.number)?) != shape(geometry_of(info)) {
                return Err(invalid(format!(
                    "{path} waits for this disk, but had another size, block size or read-only setting; \
                     serve it as before, or give it up with `rmi ublk remove {path}`"
                )));
            }
            return Ok(Some(*device));
        }
        if Instant::now() >= deadline {
            return Err(in_use(device));
        }
        thread::sleep(PAUSE);
    }
}

fn in_use(device: &DeviceInfo) -> io::Error {
    let (process, path) = (device.server_pid, path_of(device.number));
    let message = format!(
        "process {process} serves this disk already, as {}; stop it first",
        path.display()
    );
    io::Error::new(io::ErrorKind::ResourceBusy, message)
}

/// Has the kernel forget the dead server. It does that only once, and then takes queues only from the first process
/// that maps them. So whatever else can fail must come before this. Blocks.
pub(super) fn begin_recovery(control: &mut Control, device: &DeviceInfo) -> io::Result<()> {
    let deadline = Instant::now() + DEATH_NOTICED_WITHIN;
    loop {
        match control.begin_recovery(device.number) {
            Err(error) if error.raw_os_error() == Some(libc::EBUSY) => {}
            // An earlier server got this far, and no further.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => return Ok(()),
            outcome => return outcome,
        }
        if Instant::now() >= deadline {
            return Err(in_use(device));
        }
        thread::sleep(PAUSE);
    }
}

/// Syncs and removes a disk that is being served. Does nothing if somebody else has removed it, even if its number is in use again. Blocks.
pub(super) fn delete(control: &mut Control, device: &DeviceInfo) -> io::Result<()> {
    let is_same = |it: DeviceInfo| {
        it.label == device.label && [-1, std::process::id() as i32].contains(&it.server_pid)
    };
    match control.info(device.number)?.is_some_and(is_same) {
        true => sync(&path_of(device.number)).and(control.delete(device.number)),
        false => Ok(()),
    }
}

/// The kernel fails the writes that it still has when it removes a disk.
fn sync(path: &Path) -> io::Result<()> {
    let exclusive = fs::File::options()
        .read(true)
        .custom_flags(libc::O_EXCL)
        .open(path);
    let is_held = exclusive.is_err_and(|error| error.kind() == io::ErrorKind::ResourceBusy);
    if is_held {
        tracing::warn!(
            "removing {}, although it is mounted or in use; unmount it now",
            path.display()
        );
        // The file system may be on a partition, or above a volume manager.
        if !sync_in_a_child(None) {
            rustix::fs::sync();
        }
    }
    if sync_in_a_child(Some(path)) {
        return Ok(());
    }
    match fs::File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        disk => disk?.sync_all(),
    }
}

/// Says whether it has synced the disk, or else every file system. A thread of our own could not be killed
/// while it waited, and would keep the next server from taking over a dead one's disk.
fn sync_in_a_child(disk: Option<&Path>) -> bool {
    let mut sync = Command::new("sync");
    sync.args(disk)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    sync.status().is_ok_and(|status| status.success())
}

/// Checks that this process could start a [`Server`](super::Server). Parks.
///
/// # Errors
/// If the driver, io_uring or the rights are missing. The message says what to do.
#[track_caller]
pub fn check() -> io::Result<()> {
    off_reactor(Control::open).map(drop)
}

/// The disks whose servers have died. Their users wait until a server of the same device starts, or
/// until they are [removed](remove). Parks.
///
/// # Errors
/// As for [`check`].
#[track_caller]
pub fn abandoned() -> io::Result<Vec<PathBuf>> {
    let devices = off_reactor(|| ours(&mut Control::open()?))?;
    Ok(devices
        .iter()
        .filter(|it| it.state == state::QUIESCED)
        .map(|it| path_of(it.number))
        .collect())
}

/// Removes one of the [`abandoned`] disks. The requests that wait for it fail. Parks.
///
/// # Errors
/// If `path` is not one of those disks.
#[track_caller]
pub fn remove(path: impl AsRef<Path>) -> io::Result<()> {
    let path = path.as_ref();
    let remove = || {
        let mut control = Control::open()?;
        match ours(&mut control)?
            .iter()
            .find(|it| path_of(it.number) == path)
        {
            Some(device) if device.state != state::LIVE => control.delete(device.number),
            Some(device) => Err(io::Error::new(
                io::ErrorKind::ResourceBusy,
                format!(
                    "process {} serves it; stop that, which removes it",
                    device.server_pid
                ),
            )),
            None => Err(io::Error::new(
                io::ErrorKind::NotFound,
                "it is not a /dev/ublkbN that rmi has made",
            )),
        }
    };
    off_reactor(remove).map_err(|error| could_not(format_args!("remove {}", path.display()), error))
}
