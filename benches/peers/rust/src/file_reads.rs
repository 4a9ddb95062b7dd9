//! Random 4 KiB reads of a file, as fio's `randread`, with a thread for each read in flight.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rmi::fs::File;
use rmi::io::IoBuf;

const BLOCK: u64 = 4096;

pub fn nanos_each(path: &str, direct: bool, depth: u64, time: Duration) -> f64 {
    rmi::Runtime::new().unwrap().block_on(|| {
        assert!(rmi::fs::uses_io_uring(), "this comparison needs io_uring");
        let file = File::options()
            .read(true)
            .direct(direct)
            .open(path)
            .unwrap();
        let blocks = file.metadata().unwrap().len() / BLOCK;
        let is_over = AtomicBool::new(false);
        let read_until_over = |seed| {
            let (mut rng, mut reads) = (fastrand::Rng::with_seed(seed), 0);
            let mut buffer = IoBuf::new(BLOCK as usize);
            while !is_over.load(Relaxed) {
                file.read_exact_at(&mut buffer, rng.u64(..blocks) * BLOCK)
                    .unwrap();
                reads += 1;
            }
            reads
        };
        let started = Instant::now();
        let reads: u64 = rmi::scope(|s| {
            let readers =
                Vec::from_iter((0..depth).map(|seed| s.spawn(move || read_until_over(seed))));
            rmi::sleep(time);
            is_over.store(true, Relaxed);
            readers
                .into_iter()
                .map(|reader| reader.join().unwrap())
                .sum()
        });
        started.elapsed().as_nanos() as f64 / reads as f64
    })
}
