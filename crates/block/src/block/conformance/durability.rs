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
        bench.expect(0, &expected).map_err(|stop| match stop {
            Stop::Failed(finding) => Stop::Failed(format!("after {way:?} and a crash, {finding}")),
            skipped => skipped,
        })?;
    }
    Ok(())
}

/// Returns what the start of the device must hold after a crash.
fn write_durably(bench: &Bench<'_>, way: Way, rng: &mut Rng) -> Verdict<Vec<u8>> {
    bench.needs_writing()?;
    let needs_flush = match bench.info.durability {
        Durability::OnFlush => true,
        Durability::OnWrite => false,
        _ => return Err(Stop::Skipped("the device does not claim to be durable")),
    };
    let len = bench.span(16 << 10) / bench.block / 2 * bench.block;
    let mut bytes = vec![0; len];
    // An older write that is still cached must not come back.
    rng.fill(&mut bytes);
    bench.write(0, &bytes, WriteOptions::new())?;
    let fua = matches!(way, Way::WriteWithFua | Way::ZeroesWithFua);
    if let Way::WriteAndFlush | Way::WriteWithFua = way {
        rng.fill(&mut bytes);
        bench.write(0, &bytes, WriteOptions::new().with_fua(fua))?;
    } else {
        bytes.fill(0);
        let outcome = bench
            .device
            .write_zeroes(0, len as u64, ZeroOptions::new().with_fua(fua));
        succeeds("a write of zeroes", 0, len, outcome)?;
    }
    if needs_flush && !fua {
        let flushed = bench.device.flush();
        flushed.map_err(|error| Stop::Failed(format!("a flush gave {error:?}")))?;
    }
    // Losing a later write elsewhere must do no harm.
    bench.scribble(len as u64, len)?;
    Ok(bytes)
}
