//! The bytes of the NBD protocol: fixed newstyle, with simple and structured replies.
//! All numbers are big-endian.
//!
//! This module does no I/O and uses only std, since the fuzzer includes it by path.

mod options;
mod requests;

pub use options::*;
pub use requests::*;

/// Of the context `base:allocation`.
const ALLOCATION_ID: u32 = 1;

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (front, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*front)
}
