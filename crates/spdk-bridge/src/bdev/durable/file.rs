//! Flushing the file or the kernel's block device behind an aio or uring bdev.
//!
//! Each has an OS thread of its own, from its first flush on. The runtime's blocking pool would not
//! do: its threads may all be waiting for this very flush.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::{io, thread};

use super::Io;
use super::relay::Pending;
use crate::lock::Locked;
use crate::{export, framework, sys};

pub(super) struct Syncer {
    backing: Arc<Backing>,
    /// The thread ends when this is dropped.
    queue: Mutex<Option<Sender<Pending>>>,
}

struct Backing {
    bdev: String,
    /// A sync is of the file, whichever descriptor wrote to it.
    file: File,
    had_a_name: bool,
}

impl Syncer {
    /// Unless the module has only just opened `path`, that may be another file by now.
    pub(super) fn open(bdev: String, path: &str, is_new: bool) -> io::Result<Self> {
        let file = File::open(path)?;
        if !is_new && !is_open_twice(&file)? {
            return Err(io::Error::other("it is no longer the file that was opened"));
        }
        let had_a_name = file.metadata()?.nlink() > 0;
        Ok(Self {
            backing: Arc::new(Backing {
                bdev,
                file,
                had_a_name,
            }),
            queue: Mutex::new(None),
        })
    }

    /// Never parks.
    ///
    /// # Safety
    /// `io` has been submitted to us, and nothing else completes it.
    pub(super) unsafe fn flush(&self, io: Io) {
        // SAFETY: passed on from the caller.
        let pending = unsafe { Pending::new(io) };
        let mut queue = self.queue.locked();
        if queue.is_none() {
            *queue = self.start().inspect_err(|it| self.backing.tell(it)).ok();
        }
        let refused = match &*queue {
            Some(queue) => queue.send(pending).err().map(|refusal| refusal.0),
            None => Some(pending),
        };
        refused.into_iter().for_each(|it| finish(it, libc::EAGAIN));
    }

    fn start(&self) -> io::Result<Sender<Pending>> {
        let ((sender, receiver), backing) = (mpsc::channel(), Arc::clone(&self.backing));
        let builder = thread::Builder::new().name("rmi bdev sync".to_owned());
        builder.spawn(move || backing.serve(&receiver))?;
        Ok(sender)
    }
}

impl Drop for Syncer {
    /// A shutdown flushes, as it does a registered device. Its clients have gone by now, so holding
    /// up the reactor delays nobody.
    fn drop(&mut self) {
        if framework::check_running().is_err()
            && let Err(error) = self.backing.file.sync_data()
        {
            let name = &self.backing.bdev;
            let message = format!("could not flush the bdev `{name}` as it was removed: {error}");
            tracing::error!("{message}");
            export::FAILED_FLUSHES.locked().push(message);
        }
    }
}

impl Backing {
    fn serve(&self, queue: &Receiver<Pending>) {
        leave_the_reactors_cpu();
        // The kernel reports lost writes once. The next sync would succeed without them.
        let mut errno = 0;
        while let Ok(first) = queue.recv() {
            // One sync serves all the flushes that came before it began.
            let batch = Vec::from_iter([first].into_iter().chain(queue.try_iter()));
            if errno == 0
                && let Err(error) = self.sync()
            {
                self.tell(&format_args!(
                    "{error}; writes may have been lost, so its flushes fail until it is deleted \
                     and made again"
                ));
                errno = error.raw_os_error().unwrap_or(libc::EIO);
            }
            batch.into_iter().for_each(|it| finish(it, errno));
        }
    }

    fn sync(&self) -> io::Result<()> {
        self.file.sync_data()?;
        let metadata = self.file.metadata()?;
        if self.had_a_name && metadata.is_file() && metadata.nlink() == 0 {
            return Err(io::Error::other("its file has been deleted"));
        }
        Ok(())
    }

    fn tell(&self, cause: &dyn std::fmt::Display) {
        tracing::error!("could not flush the bdev `{}`: {cause}", self.bdev);
    }
}

fn finish(pending: Pending, errno: i32) {
    // SAFETY: this runs once, on the request's own thread.
    pending.resume(move |io| unsafe { sys::spdk_bdev_io_complete_aio_status(io, -errno) });
}

/// Whether another descriptor of this process is for the same file.
fn is_open_twice(file: &File) -> io::Result<bool> {
    let identity = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
    let (ours, number) = (identity(file.metadata()?), file.as_raw_fd().to_string());
    Ok(fs::read_dir("/proc/self/fd")?.flatten().any(|entry| {
        entry.file_name() != *number && fs::metadata(entry.path()).map(identity).ok() == Some(ours)
    }))
}

/// A thread inherits the one CPU of the reactor that starts it. This gives it the main thread's.
fn leave_the_reactors_cpu() {
    if let Ok(cpus) = rustix::thread::sched_getaffinity(Some(rustix::process::getpid())) {
        let _ = rustix::thread::sched_setaffinity(None, &cpus);
    }
}
