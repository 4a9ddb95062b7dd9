//! Checks of requests at and past the limits, and of the info.

use super::bench::{Bench, Stop, Verdict, require};
use crate::block::{ErrorKind, WriteOptions, ZeroOptions};

/// Makes a request of each kind, and expects `refusal` or else success. A read-only device must
/// refuse the changes for that reason, or for the same.
fn try_each(bench: &Bench<'_>, offset: u64, len: usize, refusal: Option<ErrorKind>) -> Verdict {
    let (device, mut bytes) = (bench.device, bench.pattern(len));
    let outcomes = [
        (
            "write",
            device.write(offset, (&bytes).into(), WriteOptions::new()),
        ),
        ("discard", device.discard(offset, len as u64)),
        (
            "write of zeroes",
            device.write_zeroes(offset, len as u64, ZeroOptions::new()),
        ),
        ("read", device.read(offset, (&mut bytes).into())),
    ];
    for (name, outcome) in outcomes {
        let found = outcome.as_ref().err().map(|error| error.kind());
        let is_forbidden = bench.info.read_only && name != "read";
        let expected = refusal.or(is_forbidden.then_some(ErrorKind::ReadOnly));
        require(
            found == expected || is_forbidden && found == Some(ErrorKind::ReadOnly),
            || {
                format!(
                    "a {name} of {len} bytes at {offset} gave {outcome:?}, not {:?}; start it with \
                 one of Info's checks",
                    expected.map_or(Ok(()), Err)
                )
            },
        )?;
    }
    Ok(())
}

pub(super) fn empty(bench: &Bench<'_>) -> Verdict {
    let before = bench.read(0, 2 * bench.block)?;
    for offset in [0, bench.block as u64, bench.info.size] {
        try_each(bench, offset, 0, None)?;
    }
    bench.expect(0, &before)
}

pub(super) fn past_the_end(bench: &Bench<'_>) -> Verdict {
    let (size, block) = (bench.info.size, bench.block);
    let last = size - block as u64;
    let before = bench.read(last, block)?;
    let wraps = u64::MAX / block as u64 * block as u64;
    for (offset, len) in [(size, block), (last, 2 * block), (wraps, block)] {
        try_each(bench, offset, len, Some(ErrorKind::OutOfRange))?;
    }
    bench.expect(last, &before)
}

pub(super) fn parts_of_blocks(bench: &Bench<'_>) -> Verdict {
    let block = bench.block;
    if block == 1 {
        return Err(Stop::Skipped("the block size is 1"));
    }
    let before = bench.read(0, 3 * block)?;
    for (offset, len) in [(1, block), (0, block - 1), (0, block + 1)] {
        try_each(bench, offset, len, Some(ErrorKind::InvalidInput))?;
    }
    bench.expect(0, &before)
}

pub(super) fn read_only(bench: &Bench<'_>) -> Verdict {
    if !bench.info.read_only {
        return Err(Stop::Skipped("the device is writable"));
    }
    let before = bench.read(0, bench.block)?;
    try_each(bench, 0, bench.block, None)?;
    bench.expect(0, &before)
}

pub(super) fn steady_info(bench: &Bench<'_>) -> Verdict {
    let (before, now) = (bench.info, bench.device.info());
    require(before == now, || {
        format!("it was {before:?}, and is now {now:?}")
    })
}
