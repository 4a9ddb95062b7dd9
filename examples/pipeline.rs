//! Three stages joined by bounded queues: read blocks, checksum them on every core, and add up.

use rmi::sync::queue;

fn main() -> Result<(), rmi::Error> {
    let runtime = rmi::Runtime::new()?;
    let total = runtime.block_on(|| {
        let (blocks, to_check) = queue::bounded::<Vec<u8>>(16);
        let (checksums, to_add) = queue::bounded::<u64>(16);

        rmi::spawn(move || (0..=255).try_for_each(|byte| blocks.send(vec![byte; 4096])));
        for reactor in 0..runtime.handle().reactors() {
            let (to_check, checksums) = (to_check.clone(), checksums.clone());
            rmi::spawn_on(reactor, move || {
                let checksum = |block: Vec<u8>| block.into_iter().map(u64::from).sum();
                to_check
                    .iter()
                    .try_for_each(|block| checksums.send(checksum(block)))
            });
        }
        // Each stage ends when the senders before it have gone.
        drop(checksums);
        to_add.iter().sum::<u64>()
    });
    assert_eq!(total, 4096 * 255 * 256 / 2);
    println!("the checksums add up to {total}");
    Ok(())
}
