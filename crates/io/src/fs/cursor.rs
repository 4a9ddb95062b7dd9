//! `Read`, `Write` and `Seek` for files.
//!
//! The cursor is the kernel's, so it survives `into_std`. io_uring does not move it reliably for
//! direct or concurrent calls, so each call here reads it, names its offset, and then moves it.

use std::io::{self, IoSlice, IoSliceMut, Read, Seek, SeekFrom, Write};

use rmi_sync::MutexGuard;
use rustix::fs::{FileType, OFlags};

use super::File;

/// One call's use of the cursor. The calls of a file without positions do not take turns.
struct Turn<'a> {
    file: &'a File,
    offset: Option<u64>,
    _lock: Option<MutexGuard<'a, ()>>,
}

/// A seek does not tell, since it succeeds on an eventfd and on many devices whose reads wait.
fn has_positions(file: &File) -> io::Result<bool> {
    if let Some(&known) = file.shared.has_positions.get() {
        return Ok(known);
    }
    let kind = FileType::from_raw_mode(rustix::fs::fstat(file)?.st_mode);
    let is_stored = matches!(kind, FileType::RegularFile | FileType::BlockDevice);
    let find = || is_stored && rustix::fs::tell(file).is_ok();
    Ok(*file.shared.has_positions.get_or_init(find))
}

impl<'a> Turn<'a> {
    #[track_caller]
    fn take(file: &'a File) -> io::Result<Self> {
        let (_lock, offset) = match has_positions(file)? {
            true => (
                Some(file.shared.cursor.lock()),
                Some(rustix::fs::tell(file)?),
            ),
            false => (None, None),
        };
        Ok(Self {
            file,
            offset,
            _lock,
        })
    }

    fn end(self, moved: usize, has_appended: bool) -> io::Result<usize> {
        if let Some(offset) = self.offset {
            (&self.file.std).seek(match has_appended {
                true => SeekFrom::End(0),
                false => SeekFrom::Start(offset + moved as u64),
            })?;
        }
        Ok(moved)
    }
}

macro_rules! implement {
    ($file:ty) => {
        impl Read for $file {
            #[track_caller]
            fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
                self.read_vectored(&mut [IoSliceMut::new(buf)])
            }

            #[track_caller]
            fn read_vectored(&mut self, bufs: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
                let turn = Turn::take(self)?;
                let moved = self.read_some(bufs, turn.offset)?;
                turn.end(moved, false)
            }
        }

        impl Write for $file {
            #[track_caller]
            fn write(&mut self, buf: &[u8]) -> io::Result<usize> {
                self.write_vectored(&[IoSlice::new(buf)])
            }

            #[track_caller]
            fn write_vectored(&mut self, bufs: &[IoSlice<'_>]) -> io::Result<usize> {
                let appends = rustix::fs::fcntl_getfl(&self.std)?.contains(OFlags::APPEND);
                let turn = Turn::take(self)?;
                let moved = self.write_some(bufs, turn.offset)?;
                turn.end(moved, appends)
            }

            fn flush(&mut self) -> io::Result<()> {
                Ok(())
            }
        }

        impl Seek for $file {
            #[track_caller]
            fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
                let _turn = self.shared.cursor.lock();
                (&self.std).seek(to)
            }
        }
    };
}

implement!(File);
implement!(&File);
