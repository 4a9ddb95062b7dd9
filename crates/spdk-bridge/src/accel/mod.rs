//! Blocking calls of SPDK's accel framework, which uses hardware where it has been configured, and
//! otherwise software on the caller's reactor.
//!
//! Memory that is unfit for DMA is copied, and [`bounces`] counts that. Every other call parks.
//! While SPDK's subsystems are not running, calls fail with `Offline`.
//!
//! ```
//! # use rmi_spdk as spdk;
//! # let _limit = rmi_testkit::time_limit();
//! # let _spdk = spdk::Spdk::builder().pci(false).huge_pages(false).start()?;
//! assert_eq!(spdk::accel::crc32c(b"123456789".into(), 0)?, 0xE306_9283);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![allow(unsafe_code)]

mod deflate;
mod xts;

use std::ffi::{c_int, c_void};
use std::sync::{Arc, OnceLock};

pub use deflate::{compress, decompress};
use rmi_block::block::{Error, ErrorKind, Result};
use rmi_io::{Bufs, BufsMut};
use rmi_runtime::raw::waiting::Wait;
pub use xts::XtsKey;

use crate::channels::{Channel, Channels};
use crate::completion::{complete, submit};
use crate::dispatch::on_a_reactor;
use crate::dma::Needs;
use crate::host::host;
use crate::status::Status;
use crate::sys;

/// Of one request. The software module counts bytes in an `int`.
const LONGEST: usize = 1 << 30;

static NEEDS: Needs = Needs::new(1);

const DONE: sys::spdk_accel_completion_cb = Some(on_done);

static CHANNELS: OnceLock<Arc<Channels>> = OnceLock::new();

/// Call it once the framework has started. It hands out channels earlier, before it has modules.
pub(crate) fn open() {
    if let Ok(host) = host() {
        CHANNELS.get_or_init(|| Channels::new(host.lcores.len()));
    }
}

/// The framework's end waits for this.
pub(crate) fn close() {
    if let Some(channels) = CHANNELS.get() {
        channels.close(|| ());
    }
}

unsafe extern "C" fn on_done(argument: *mut c_void, status: c_int) {
    // SAFETY: a task completes on the thread of its channel.
    unsafe { complete(argument, Status(-status.abs())) };
}

/// `start` gets the channel and the callback's argument. The caller is on a reactor.
fn request(
    reason: &'static &'static str,
    mut start: impl FnMut(Channel, *mut c_void) -> c_int,
) -> Result<()> {
    let wait = Wait::new(reason);
    // SAFETY: the framework runs from before the channels are opened until they are closed.
    let open = || unsafe { sys::spdk_accel_get_io_channel() };
    let call = |channel| submit(&wait, |argument| start(channel, argument)).check();
    CHANNELS
        .get()
        .and_then(|channels| channels.with(&wait, open, call))
        .ok_or(crate::Error::NotRunning)?
}

fn check_lengths(one: usize, other: usize) -> Result<()> {
    let differ = || {
        Error::new(
            ErrorKind::InvalidInput,
            format!("the lengths differ: {one} and {other}"),
        )
    };
    (one == other).then_some(()).ok_or_else(differ)
}

/// How many buffers were copied because they were unfit for DMA.
pub fn bounces() -> u64 {
    NEEDS.bounces()
}

/// Copies `from` to `into`, which has the same length.
pub fn copy(mut into: BufsMut<'_>, from: Bufs<'_>) -> Result<()> {
    check_lengths(into.len(), from.len())?;
    let mut from = from;
    on_a_reactor(|_| {
        for mut segment in into.iter_mut() {
            while let Some(first) = from.iter().next().filter(|_| !segment.is_empty()) {
                let len = first.len().min(segment.len());
                let (target, rest) = segment.split_at_mut(len);
                copy_piece(target, &first[..len])?;
                (segment, from) = (rest, from.split_at(len).1);
            }
        }
        Ok(())
    })
}

fn copy_piece(into: &mut [u8], from: &[u8]) -> Result<()> {
    let len = into.len() as u64;
    NEEDS.lend(from.into(), 1, |from| {
        NEEDS.lend_mut(into.into(), 1, |into| {
            // SAFETY: each is one segment of this length, lent until the completion (invariant 6).
            request(&"accel::copy", |channel, argument| unsafe {
                sys::spdk_accel_submit_copy(
                    channel,
                    into[0].iov_base,
                    from[0].iov_base,
                    len,
                    DONE,
                    argument,
                )
            })
        })
    })
}

/// The CRC-32C of `data`, as iSCSI and NVMe have it. `seed` is 0, or the result for the data before.
pub fn crc32c(data: Bufs<'_>, seed: u32) -> Result<u32> {
    let mut parts = data.chunks(LONGEST);
    parts.try_fold(seed, |seed, part| crc32c_of_part(part, seed))
}

fn crc32c_of_part(data: Bufs<'_>, seed: u32) -> Result<u32> {
    on_a_reactor(|_| {
        let mut register = 0;
        NEEDS.lend(data, 1, |data| {
            // SAFETY: the segments and the result are lent until the completion.
            request(&"accel::crc32c", |channel, argument| unsafe {
                let (start, count) = (data.as_mut_ptr(), data.len() as u32);
                sys::spdk_accel_submit_crc32cv(
                    channel,
                    &raw mut register,
                    start,
                    count,
                    seed,
                    DONE,
                    argument,
                )
            })
        })?;
        Ok(!register)
    })
}

/// Sets `into` to the XOR of 2 to 32 `sources` of its length.
pub fn xor(into: &mut [u8], sources: &[&[u8]]) -> Result<()> {
    fn gather(into: &mut [u8], sources: &[&[u8]], lent: &mut Vec<*mut c_void>) -> Result<()> {
        if let [first, rest @ ..] = sources {
            return NEEDS.lend((*first).into(), 1, |source| {
                lent.push(source[0].iov_base);
                gather(into, rest, lent)
            });
        }
        let (len, count) = (into.len() as u64, lent.len() as u32);
        NEEDS.lend_mut(into.into(), 1, |into| {
            // SAFETY: each is one segment of this length, lent until the completion.
            request(&"accel::xor", |channel, argument| unsafe {
                sys::spdk_accel_submit_xor(
                    channel,
                    into[0].iov_base,
                    lent.as_mut_ptr(),
                    count,
                    len,
                    DONE,
                    argument,
                )
            })
        })
    }
    if !(2..=32).contains(&sources.len()) {
        let message = format!("XOR takes 2 to 32 sources, not {}", sources.len());
        return Err(Error::new(ErrorKind::InvalidInput, message));
    }
    sources
        .iter()
        .try_for_each(|source| check_lengths(into.len(), source.len()))?;
    on_a_reactor(|_| {
        into.chunks_mut(LONGEST)
            .enumerate()
            .try_for_each(|(index, part)| {
                let parts = Vec::from_iter(
                    sources
                        .iter()
                        .map(|source| &source[index * LONGEST..][..part.len()]),
                );
                gather(part, &parts, &mut Vec::new())
            })
    })
}
