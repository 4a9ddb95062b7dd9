//! What one file has held since its last sync.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;

use rustix::fs::{SeekFrom, seek};

use super::Luck;

/// A crash tears a write only between these.
const SECTOR: u64 = 512;

pub(super) struct Contents {
    /// With a cursor and flags of its own.
    file: File,
    /// Before each change, oldest first.
    sizes: Vec<u64>,
    /// By offset: what a sector held before each change, oldest first.
    sectors: BTreeMap<u64, Vec<[u8; SECTOR as usize]>>,
}

impl Contents {
    /// `None` for a file outside `folder`, which the machine was handed and a crash leaves alone.
    pub(super) fn new(file: BorrowedFd<'_>, folder: &Path) -> io::Result<Option<Self>> {
        let link = format!("/proc/self/fd/{}", file.as_raw_fd());
        if !fs::read_link(&link)?.starts_with(folder.canonicalize()?) {
            return Ok(None);
        }
        // A file that is open for writing need not allow another to open it so.
        let mode = fs::metadata(&link)?.permissions();
        fs::set_permissions(&link, Permissions::from_mode(0o600))?;
        let file = File::options().read(true).write(true).open(&link);
        fs::set_permissions(&link, mode)?;
        Ok(Some(Self {
            file: file?,
            sizes: Vec::new(),
            sectors: BTreeMap::new(),
        }))
    }

    /// Zeroes change no hole, so only a write needs those saved.
    pub(super) fn save(&mut self, range: Range<u64>, is_write: bool) -> io::Result<()> {
        let size = self.file.metadata()?.len();
        if self.sizes.last() != Some(&size) {
            self.sizes.push(size);
        }
        let (mut at, end) = (range.start / SECTOR * SECTOR, range.end);
        while at < end && !range.is_empty() {
            let mut sector = [0; SECTOR as usize];
            if !is_write {
                match seek(&self.file, SeekFrom::Data(at)) {
                    Ok(data) if data < end => at = data / SECTOR * SECTOR,
                    _ => break,
                }
            }
            let present = size.saturating_sub(at).min(SECTOR) as usize;
            self.file.read_exact_at(&mut sector[..present], at)?;
            // Which zeroes are holes is up to the host, and must not change what the seed draws.
            if is_write || sector != [0; SECTOR as usize] {
                self.sectors.entry(at).or_default().push(sector);
            }
            at += SECTOR;
        }
        Ok(())
    }

    /// The size and each sector go back to some moment since the sync.
    pub(super) fn crash(self, luck: Luck) -> io::Result<()> {
        let size = self.sizes.get(luck.kept(self.sizes.len())).copied();
        let size = size.unwrap_or(self.file.metadata()?.len());
        for (&at, earlier) in self.sectors.range(..size) {
            if let Some(sector) = earlier.get(luck.kept(earlier.len())) {
                self.file.write_all_at(sector, at)?;
            }
        }
        self.file.set_len(size)
    }
}
