//! The check that needs a crash.

use fastrand::Rng;

use super::bench::{Bench, Stop, Verdict, require, succeeds};
use crate::block::{BlockDevice, Durability, WriteOptions, ZeroOptions};

const ROUNDS: u32 = 48;

#[derive(Clone, Copy, Debug)]
enum Way {
    WriteAndFlush,
    WriteWithFua,
    ZeroesAndFlush,
    ZeroesWithFua,
}

pub(super) fn survives<D: BlockDevice>(
    mut device: D,
    mut power_cycle: impl FnMut(D) -> D,
) -> Verdict {
    let ways = [
        Way::WriteAndFlush,
        Way::WriteWithFua,
        Way::ZeroesAndFlush,
        Way::ZeroesWithFua,
    ];
    let mut rng = Rng::with_seed(1);
    for way in ways.into_iter().cycle().take(ROUNDS as usize) {
        let id = device.info().id;
        let expected = write_durably(&Bench::new(&device)?, way, &mut rng)?;
        device = power_cycle(device);
        let bench = Bench::new(&device)?;
        require(bench.info.id == id, || {
            format!("its id was {id}, and is now {}", bench.info.id)
        })?;
        let mut places = expected.iter();
        places
            .try_for_each(|(offset, bytes)| bench.expect(*offset, bytes))
            .map_err(|stop| match stop {
                Stop::Failed(finding) => {
                    Stop::Failed(format!("after {way:?} and a crash, {finding}"))
                }
                skipped => skipped,
            })?;
    }
    Ok(())
}

/// Returns some places all over the device, and what they must hold after a crash.
fn write_durably(bench: &Bench<'_>, way: Way, rng: &mut Rng) -> Verdict<Vec<(u64, Vec<u8>)>> {
    const PLACES: u64 = 4;
    bench.needs_writing()?;
    let needs_flush = match bench.info.durability {
        Durability::OnFlush => true,
        Durability::OnWrite => false,
        _ => return Err(Stop::Skipped("the device does not claim to be durable")),
    };
    let fua = matches!(way, Way::WriteWithFua | Way::ZeroesWithFua);
    let (block, share) = (
        bench.block as u64,
        bench.info.size / bench.block as u64 / PLACES,
    );
    let mut expected = Vec::new();
    for place in 0..PLACES {
        let count = rng.u64(1..=(share / 2).min(bench.span(16 << 10) as u64 / block));
        // The first block of each share stays free.
        let offset = (place * share + rng.u64(1..=share - count)) * block;
        let mut bytes = vec![0; (count * block) as usize];
        // An older write that is still cached must not come back.
        rng.fill(&mut bytes);
        bench.write(offset, &bytes, WriteOptions::new())?;
        if let Way::WriteAndFlush | Way::WriteWithFua = way {
            rng.fill(&mut bytes);
            bench.write(offset, &bytes, WriteOptions::new().with_fua(fua))?;
        } else {
            bytes.fill(0);
            let options = ZeroOptions::new().with_fua(fua);
            let outcome = bench.device.write_zeroes(offset, count * block, options);
            succeeds("a write of zeroes", offset, bytes.len(), outcome)?;
        }
        expected.push((offset, bytes));
    }
    if needs_flush && !fua {
        let flushed = bench.device.flush();
        flushed.map_err(|error| Stop::Failed(format!("a flush gave {error:?}")))?;
    }
    // Losing a later write elsewhere must do no harm.
    bench.scribble(0, bench.block)?;
    Ok(expected)
}
