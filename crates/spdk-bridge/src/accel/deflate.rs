//! Raw DEFLATE streams, as in RFC 1951.

use miniz_oxide::inflate::TINFLStatus;
use miniz_oxide::inflate::core::{self, DecompressorOxide, inflate_flags};
use rmi_block::block::{Error, ErrorKind, Result};

use super::{DONE, LONGEST, NEEDS, request};
use crate::dispatch::on_a_reactor;
use crate::sys;

/// A final block with fixed codes, and nothing in it. SPDK cannot make or read it.
const EMPTY: [u8; 2] = [3, 0];

fn check_sizes(into: &[u8], from: &[u8]) -> Result<()> {
    let too_long = || {
        Error::new(
            ErrorKind::InvalidInput,
            "DEFLATE takes buffers of up to 1 GiB",
        )
    };
    (into.len().max(from.len()) <= LONGEST)
        .then_some(())
        .ok_or_else(too_long)
}

fn too_small(len: usize) -> Error {
    Error::new(
        ErrorKind::NoSpace,
        format!("the result does not fit {len} bytes"),
    )
}

/// Compresses `from` to the start of `into`, and returns the length there.
///
/// # Errors
/// `NoSpace` if it does not fit.
pub fn compress(into: &mut [u8], from: &[u8]) -> Result<usize> {
    check_sizes(into, from)?;
    let (room, mut len) = (into.len(), 0);
    let front = into.first_chunk_mut().ok_or_else(|| too_small(room))?;
    if from.is_empty() {
        *front = EMPTY;
        return Ok(EMPTY.len());
    }
    let outcome = on_a_reactor(|_| {
        NEEDS.lend(from.into(), 1, |from| {
            NEEDS.lend_mut(into.into(), 1, |into| {
                // SAFETY: each is one segment, and they and the length are lent until the completion.
                request(&"accel::compress", |channel, argument| unsafe {
                    let (into, from) = (into[0].iov_base, from.as_mut_ptr());
                    sys::spdk_accel_submit_compress(
                        channel,
                        into,
                        room as u64,
                        from,
                        1,
                        &raw mut len,
                        DONE,
                        argument,
                    )
                })
            })
        })
    });
    match outcome {
        Err(error) if error.kind() == ErrorKind::Busy => Err(too_small(room)),
        outcome => outcome.map(|()| len as usize),
    }
}

/// Decompresses one whole stream to the start of `into`, and returns the length there.
///
/// SPDK's software module loops for ever on a damaged stream, or one that does not fit. So the
/// stream is first checked on the caller's core, which costs as much as decompressing it.
///
/// # Errors
/// `Corrupted` if `from` is not exactly one stream, and `NoSpace` if the result does not fit.
pub fn decompress(into: &mut [u8], from: &[u8]) -> Result<usize> {
    check_sizes(into, from)?;
    let flags = inflate_flags::TINFL_FLAG_USING_NON_WRAPPING_OUTPUT_BUF;
    let expected = match core::decompress(
        &mut Box::<DecompressorOxide>::default(),
        from,
        into,
        0,
        flags,
    ) {
        (TINFLStatus::Done, taken, len) if taken == from.len() => len,
        (TINFLStatus::HasMoreOutput, ..) => return Err(too_small(into.len())),
        _ => {
            return Err(Error::new(
                ErrorKind::Corrupted,
                "it is not a whole DEFLATE stream",
            ));
        }
    };
    if expected == 0 {
        return Ok(0);
    }
    let mut len = 0;
    into[..expected].fill(0);
    on_a_reactor(|_| {
        NEEDS.lend(from.into(), 1, |from| {
            NEEDS.lend_mut(into.into(), 1, |into| {
                // SAFETY: each is one segment, and they and the length are lent until the completion.
                request(&"accel::decompress", |channel, argument| unsafe {
                    let (into, from) = (into.as_mut_ptr(), from.as_mut_ptr());
                    sys::spdk_accel_submit_decompress(
                        channel,
                        into,
                        1,
                        from,
                        1,
                        &raw mut len,
                        DONE,
                        argument,
                    )
                })
            })
        })
    })?;
    Ok(len as usize)
}
