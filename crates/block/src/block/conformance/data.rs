//! Checks that data is stored and returned.

use std::io::{IoSlice, IoSliceMut};
use std::panic;

use fastrand::Rng;
use rmi_io::IoBuf;
use rmi_runtime::Handle;

use super::bench::{Bench, Stop, Verdict, compare, require, succeeds};
use crate::block::{Durability, WriteOptions, ZeroOptions};

pub(super) fn fills_the_buffer(bench: &Bench<'_>) -> Verdict {
    let last = bench.info.size - bench.block as u64;
    for (offset, len) in [(0, bench.span(64 << 10)), (last, bench.block)] {
        // Both reads start from different bytes, so any that are left alone differ.
        require(bench.read(offset, len)? == bench.read(offset, len)?, || {
            format!("two reads of {len} bytes at {offset} differ; is all of the buffer written?")
        })?;
    }
    Ok(())
}

pub(super) fn round_trips(bench: &Bench<'_>) -> Verdict {
    bench.needs_writing()?;
    let block = bench.block;
    let mut model = bench.scribble(0, 8 * block)?;
    for (first, count) in [(0, 1), (3, 1), (1, 2), (2, 5), (7, 1)] {
        let written = bench.scribble((first * block) as u64, count * block)?;
        model[first * block..][..written.len()].copy_from_slice(&written);
        bench.expect(0, &model)?;
    }
    let last = bench.info.size - block as u64;
    bench.expect(last, &bench.scribble(last, block)?)?;
    bench.expect(0, &model)
}

pub(super) fn scatter_lists(bench: &Bench<'_>) -> Verdict {
    let len = bench.info.transfer_size(bench.span(16 << 10));
    let (device, plain) = (bench.device, WriteOptions::new());
    // Segments of odd sizes at odd addresses, and more of them than one system call takes.
    for size in [len, len / 2 + 1, 509, 7] {
        let mut expected = bench.read(0, len)?;
        if !bench.info.read_only {
            let bytes = bench.pattern(len + 1);
            let mut slices: Vec<_> = bytes[1..].chunks(size).map(IoSlice::new).collect();
            slices.insert(slices.len() / 2, IoSlice::new(&[]));
            succeeds(
                "a scattered write",
                0,
                len,
                device.write(0, (&slices).into(), plain),
            )?;
            expected = bytes[1..].to_vec();
            bench.expect(0, &expected)?;
        }
        let mut bytes = bench.pattern(len + 3);
        let mut slices: Vec<_> = bytes[3..].chunks_mut(size).map(IoSliceMut::new).collect();
        slices.insert(slices.len() / 2, IoSliceMut::new(&mut []));
        succeeds(
            "a scattered read",
            0,
            len,
            device.read(0, (&mut slices).into()),
        )?;
        compare(0, &bytes[3..], &expected)?;
    }
    let mut pooled = IoBuf::from(&bench.pattern(len)[..]);
    if !bench.info.read_only {
        succeeds(
            "a write from an IoBuf",
            0,
            len,
            device.write(0, pooled.bufs(), plain),
        )?;
        bench.expect(0, &pooled)?;
        pooled.fill(0);
    }
    succeeds(
        "a read into an IoBuf",
        0,
        len,
        device.read(0, pooled.bufs_mut()),
    )?;
    bench.expect(0, &pooled)
}

pub(super) fn long_transfer(bench: &Bench<'_>) -> Verdict {
    let (offset, len) = (
        bench.block as u64,
        bench.span((8 << 20) + bench.block) - bench.block,
    );
    match bench.info.read_only {
        true => bench.expect(offset, &bench.read(offset, len)?),
        false => bench.expect(offset, &bench.scribble(offset, len)?),
    }
}

pub(super) fn flushes(bench: &Bench<'_>) -> Verdict {
    bench.needs_writing()?;
    let (bytes, forced) = (
        bench.pattern(bench.block),
        WriteOptions::new().with_fua(true),
    );
    if bench.info.durability == Durability::Unflushable {
        let has_failed = bench.device.flush().is_err() && bench.write(0, &bytes, forced).is_err();
        return require(has_failed, || {
            "it is unflushable, but claims to have flushed".to_owned()
        });
    }
    let written = bench.scribble(0, bench.block)?;
    for _ in 0..2 {
        let flushed = bench.device.flush();
        flushed.map_err(|error| Stop::Failed(format!("a flush gave {error:?}")))?;
        bench.expect(0, &written)?;
    }
    bench.scribble(0, bench.block)?;
    bench.write(0, &bytes, forced)?;
    bench.expect(0, &bytes)
}

pub(super) fn zeroes(bench: &Bench<'_>) -> Verdict {
    bench.needs_writing()?;
    let (block, can_flush) = (
        bench.block,
        bench.info.durability != Durability::Unflushable,
    );
    let plain = ZeroOptions::new();
    for options in [
        plain,
        plain.with_may_discard(true),
        plain.with_fua(can_flush),
    ] {
        for span in [3 * block, bench.span(1200 << 10)] {
            let (mut model, len) = (bench.scribble(0, span)?, span - 2 * block);
            let outcome = bench.device.write_zeroes(block as u64, len as u64, options);
            succeeds("a write of zeroes", block as u64, len, outcome)?;
            model[block..][..len].fill(0);
            bench.expect(0, &model)?;
        }
    }
    Ok(())
}

pub(super) fn discards(bench: &Bench<'_>) -> Verdict {
    bench.needs_writing()?;
    let (mut model, block) = (bench.scribble(0, bench.span(2 << 20))?, bench.block);
    let blocks = model.len() / block;
    for (first, count) in [
        (1, 1),
        (blocks / 8 + 1, blocks / 16),
        (blocks / 3, blocks / 4),
    ] {
        let (start, len) = (first * block, count * block);
        let (offset, end) = (start as u64, start + len);
        succeeds(
            "a discard",
            offset,
            len,
            bench.device.discard(offset, len as u64),
        )?;
        bench.expect(0, &model[..start])?;
        bench.expect(end as u64, &model[end..])?;
        bench.read(offset, len)?;
        model[start..end].copy_from_slice(&bench.scribble(offset, len)?);
    }
    bench.expect(0, &model)
}

pub(super) fn resets(bench: &Bench<'_>) -> Verdict {
    let before = match bench.info.read_only {
        true => bench.read(0, bench.block)?,
        false => bench.scribble(0, bench.block)?,
    };
    let reset = bench.device.reset();
    reset.map_err(|error| Stop::Failed(format!("a reset gave {error:?}")))?;
    bench.expect(0, &before)
}

pub(super) fn agrees_with_a_model(bench: &Bench<'_>) -> Verdict {
    bench.needs_writing()?;
    let (mut model, mut rng) = (bench.scribble(0, bench.span(512 << 10))?, Rng::with_seed(1));
    let blocks = model.len() / bench.block;
    for _ in 0..200 {
        let first = rng.usize(..blocks);
        let len = rng.usize(1..=(blocks - first).min(blocks / 8)) * bench.block;
        let (offset, part) = (
            (first * bench.block) as u64,
            &mut model[first * bench.block..][..len],
        );
        match rng.u32(..5) {
            0 | 1 => part.copy_from_slice(&bench.scribble(offset, len)?),
            2 => {
                let options = ZeroOptions::new().with_may_discard(rng.bool());
                let outcome = bench.device.write_zeroes(offset, len as u64, options);
                succeeds("a write of zeroes", offset, len, outcome)?;
                part.fill(0);
            }
            _ => bench.expect(offset, part)?,
        }
    }
    bench.expect(0, &model)
}

/// The threads' blocks are interleaved, which catches a careless read-modify-write.
pub(super) fn works_in_parallel(bench: &Bench<'_>) -> Verdict {
    const THREADS: usize = 16;
    let no_runtime = || Stop::Failed("call the checks inside Runtime::block_on".to_owned());
    let reactors = Handle::try_current().ok_or_else(no_runtime)?.reactors();
    let block = bench.block;
    let blocks = (bench.area / block).min(16 * THREADS);
    let mut model = bench.read(0, blocks * block)?;
    let mut shares: Vec<Vec<(u64, &mut [u8])>> = (0..THREADS).map(|_| Vec::new()).collect();
    for (index, part) in model.chunks_mut(block).enumerate() {
        shares[index % THREADS].push(((index * block) as u64, part));
    }
    let work = |share: Vec<(u64, &mut [u8])>| {
        share.into_iter().try_for_each(|(offset, part)| {
            if !bench.info.read_only {
                part.copy_from_slice(&bench.scribble(offset, block)?);
            }
            rmi_runtime::yield_now();
            bench.expect(offset, part)
        })
    };
    let outcomes = rmi_runtime::scope(|scope| {
        let start = |(index, share)| scope.spawn_on(index % reactors, move || work(share));
        let threads: Vec<_> = shares.into_iter().enumerate().map(start).collect();
        Vec::from_iter(threads.into_iter().map(|thread| thread.join()))
    });
    for outcome in outcomes {
        outcome.unwrap_or_else(|payload| panic::resume_unwind(payload))?;
    }
    bench.expect(0, &model)
}
