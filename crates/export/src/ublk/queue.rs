//! The threads that serve a disk. Each has one tag of one queue, and takes its requests in turn.

use std::fs::File;
use std::io;
use std::sync::Arc;

use rmi_block::block::{ErrorKind, Info, ZeroOptions};
use rmi_io::IoBuf;
use rmi_runtime::CancelToken;
use rmi_sync::{IVar, WaitGroup, oneshot};

use super::abi::{DeviceInfo, Request, operation};
use super::fetch::{Table, Tag};
use crate::engine::{Disk, Engine, Export, Outcome, could_not, never_ran};

/// Starts a thread for every tag. Those have all begun to ask for requests if this succeeds, and none
/// has if it fails. They end when the kernel removes the disk, and are members of `threads` until then.
/// `when_ready` is called once the threads have all that they need, and before the queues are opened.
pub(super) fn start(
    engine: &Arc<Engine>,
    device: &DeviceInfo,
    info: Info,
    threads: &WaitGroup,
    when_ready: impl FnOnce() -> io::Result<()>,
) -> io::Result<()> {
    let tables = Arc::new(IVar::<Vec<Arc<Table>>>::new());
    let prepare = || {
        let mut started = Vec::new();
        for queue in 0..usize::from(device.queues) {
            for index in 0..device.depth {
                let ((ready, is_ready), longest) = (oneshot(), device.longest_request);
                let (theirs, tables, member) =
                    (Arc::clone(engine), Arc::clone(&tables), threads.clone());
                let thread = engine.connection_thread(&CancelToken::new());
                let thread = thread.name(format!("ublk{} queue {queue}", device.number));
                let thread =
                    thread
                        .reactor(queue % engine.runtime.reactors())
                        .spawn(move || {
                            let _member = member;
                            prepare_reactor(index)?;
                            let buffer = IoBuf::try_unzeroed(longest as usize)?;
                            let _ = ready.write(());
                            if let Some(table) = tables.read().get(queue) {
                                let mut tag = Tag::new(Arc::clone(table), index, buffer);
                                let disk = Disk::new(&theirs, theirs.exports[0].clone(), info);
                                // A runtime that stops does not cancel this token, so that the kernel can sync.
                                disk.abort.run(|| serve(&disk, &mut tag));
                            }
                            drop((tables, theirs));
                            Ok(())
                        })?;
                started.push((is_ready, thread));
            }
        }
        for (is_ready, thread) in started {
            is_ready
                .read()
                .or_else(|_| -> io::Result<()> { thread.join().map_err(never_ran)? })?;
        }
        when_ready()?;
        let path = format!("/dev/ublkc{}", device.number);
        let file = File::options().read(true).write(true).open(&path);
        let file = Arc::new(file.map_err(|error| could_not(format_args!("open {path}"), error))?);
        (0..device.queues)
            .map(|queue| Table::map(&file, device, queue))
            .collect()
    };
    let outcome: io::Result<Vec<_>> = prepare();
    let _ = tables.write(outcome.as_ref().cloned().unwrap_or_default());
    outcome.map(drop)
}

fn prepare_reactor(index: u16) -> io::Result<()> {
    if !rmi_io::fs::uses_io_uring() {
        return Err(io::Error::new(
            io::ErrorKind::Unsupported,
            "a reactor could not get an io_uring",
        ));
    }
    if index == 0 {
        // When this reactor needs memory, the kernel must not wait for writes to this very disk.
        let _ = rustix::process::configure_io_flusher_behavior(true);
    }
    Ok(())
}

fn serve(disk: &Disk, tag: &mut Tag) {
    let mut result = None;
    loop {
        match tag.exchange(result) {
            Ok(request) => {
                result = Some(
                    perform(disk, &request, tag.buffer()).unwrap_or_else(|kind| -number_of(kind)),
                )
            }
            // The disk has been removed.
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => return,
            Err(error) => {
                let error = could_not("get requests from ublk", error);
                disk.engine.warnings.warn(format_args!("{error}"));
                disk.engine.fail(error);
                return disk.engine.stop.cancel();
            }
        }
    }
}

fn number_of(kind: ErrorKind) -> i32 {
    match kind {
        ErrorKind::NoSpace => libc::ENOSPC,
        ErrorKind::Corrupted => libc::ENODATA,
        ErrorKind::TimedOut => libc::ETIMEDOUT,
        // The kernel takes some other numbers for a success or a reason to retry.
        _ => libc::EIO,
    }
}

/// Returns the bytes of data that it has moved.
#[inline]
fn perform(disk: &Disk, request: &Request, buffer: &mut IoBuf) -> Outcome<i32> {
    let sector = u64::from(Export::SECTOR);
    let (offset, len) = (
        request.first_sector.saturating_mul(sector),
        u64::from(request.sectors) * sector,
    );
    let fua = request.flags & Request::FUA != 0;
    match request.flags as u8 {
        operation::READ if len <= buffer.len() as u64 => {
            let mut into = buffer.bufs_mut().split_at(len as usize).0;
            into.fill(0);
            disk.read(offset, into).map(|()| len as i32)
        }
        operation::WRITE if len <= buffer.len() as u64 => disk
            .write(offset, buffer.bufs().split_at(len as usize).0, fua)
            .map(|()| len as i32),
        operation::FLUSH => disk.flush().map(|()| 0),
        operation::DISCARD => disk.discard(offset, len, fua).map(|()| 0),
        operation::WRITE_ZEROES => {
            let options =
                ZeroOptions::new().with_may_discard(request.flags & Request::KEEP_SPACE == 0);
            disk.write_zeroes(offset, len, options.with_fua(fua))
                .map(|()| 0)
        }
        _ => Err(ErrorKind::Unsupported),
    }
}
