//! Checks of what a device says about its holes and zeroes.

use super::bench::{Bench, Stop, Verdict, require, succeeds};
use crate::block::{ErrorKind, ExtentKind, WriteOptions, ZeroOptions};

/// Walks the extents from `offset` to `end`, and reads those that are said to be zeroes.
fn walk(bench: &Bench<'_>, mut offset: u64, end: u64) -> Verdict {
    while offset < end {
        let asked = end - offset;
        let about = move |what| format!("the extent of {asked} bytes at {offset} {what}");
        let extent = bench.device.extent_at(offset, asked);
        let extent = extent.map_err(|error| Stop::Failed(about(format!("gave {error:?}"))))?;
        let is_whole = extent.len.is_multiple_of(bench.block as u64);
        require(is_whole && (1..=asked).contains(&extent.len), || {
            about(format!(
                "is {extent:?}, but must be whole blocks of that range"
            ))
        })?;
        if extent.kind != ExtentKind::Data {
            let bytes = bench.read(offset, extent.len as usize)?;
            require(bytes.iter().all(|&byte| byte == 0), || {
                about(format!("is {extent:?}, but does not read as zeroes"))
            })?;
        }
        offset += extent.len;
    }
    Ok(())
}

pub(super) fn extents(bench: &Bench<'_>) -> Verdict {
    let (device, block, span) = (bench.device, bench.block, bench.span(1 << 20));
    let (size, step) = (bench.info.size, block as u64);
    let outcome = device.extent_at(size, step).map_err(|error| error.kind());
    require(outcome == Err(ErrorKind::OutOfRange), || {
        format!("an extent past the end gave {outcome:?}, but should be OutOfRange")
    })?;
    walk(bench, 0, span as u64)?;
    walk(bench, size - step, size)?;
    if bench.info.read_only {
        return Ok(());
    }
    let sparse = ZeroOptions::new().with_may_discard(true);
    let outcome = device.write_zeroes(0, span as u64, sparse);
    succeeds("a write of zeroes", 0, span, outcome)?;
    // These are not flushed, so a device with a cache must look there too.
    for index in [1, span / block / 3, span / block - 1] {
        bench.write(index as u64 * step, &vec![1; block], WriteOptions::new())?;
        walk(bench, 0, span as u64)?;
        walk(bench, step, span as u64 - step)?;
    }
    bench.scribble(0, span)?;
    succeeds(
        "a discard",
        step,
        span - block,
        device.discard(step, span as u64 - step),
    )?;
    walk(bench, 0, span as u64)
}

pub(super) fn quick_zeroes(bench: &Bench<'_>) -> Verdict {
    bench.needs_writing()?;
    let (block, span) = (bench.block, bench.span(256 << 10));
    for may_discard in [false, true] {
        let (mut model, len) = (bench.scribble(0, span)?, span - 2 * block);
        let options = ZeroOptions::new().with_may_discard(may_discard);
        match (bench.device).write_zeroes_quickly(block as u64, len as u64, options) {
            Err(error) if error.kind() == ErrorKind::Unsupported => {}
            outcome => {
                succeeds("a quick write of zeroes", block as u64, len, outcome)?;
                model[block..][..len].fill(0);
            }
        }
        bench.expect(0, &model)?;
    }
    Ok(())
}
