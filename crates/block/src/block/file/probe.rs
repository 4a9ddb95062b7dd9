//! What the kernel knows about an open file. These calls block.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::time::UNIX_EPOCH;

use rmi_io::raw::simulated::file_number;
use rustix::fs::{AtFlags, StatxFlags};

use crate::block::DeviceId;

pub(super) struct Facts {
    pub(super) size: u64,
    pub(super) id: DeviceId,
    pub(super) is_raw: bool,
    /// The unit of direct I/O.
    pub(super) sector: u32,
}

pub(super) fn probe(mut file: &File) -> io::Result<Facts> {
    let metadata = file.metadata()?;
    if metadata.file_type().is_block_device() {
        return Ok(Facts {
            size: file.seek(SeekFrom::End(0))?,
            id: raw_id(metadata.rdev()),
            is_raw: true,
            sector: rustix::fs::ioctl_blksszget(file)?,
        });
    }
    // The time of birth tells the file from an earlier one that had its inode.
    let born = metadata
        .created()
        .ok()
        .and_then(|at| at.duration_since(UNIX_EPOCH).ok());
    let (file_system, inode) = (rustix::fs::fstatvfs(file)?.f_fsid, metadata.ino());
    let name = format!(
        "file {file_system} {inode} {}",
        born.unwrap_or_default().as_nanos()
    );
    let number = file_number(&name);
    let name = number.map_or(name, |number| format!("simulated file {number}"));
    // Kernels before 6.1 do not say.
    let direct = rustix::fs::statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN);
    let sector = direct.map_or(0, |of| of.stx_dio_offset_align.max(of.stx_dio_mem_align));
    Ok(Facts {
        size: metadata.len(),
        id: DeviceId::from_name(name),
        is_raw: false,
        sector: if sector == 0 || number.is_some() {
            4096
        } else {
            sector
        },
    })
}

/// From the device's world-wide name, or else from its number, which a reboot may change.
fn raw_id(device: u64) -> DeviceId {
    let number = format!(
        "{}:{}",
        rustix::fs::major(device),
        rustix::fs::minor(device)
    );
    let read = |name: &str| {
        let text = fs::read_to_string(format!("/sys/dev/block/{number}/{name}")).ok()?;
        Some(text.trim().to_owned()).filter(|text| !text.is_empty())
    };
    let partition = read("partition").unwrap_or_default();
    let disk = if partition.is_empty() { "." } else { ".." };
    let mut names = ["wwid", "device/wwid", "dm/uuid"].into_iter();
    let name = names.find_map(|name| read(&format!("{disk}/{name}")));
    DeviceId::from_name(format!(
        "device {} {partition}",
        name.as_ref().unwrap_or(&number)
    ))
}
