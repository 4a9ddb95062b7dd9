//! What a node does for its own disk in the background.

use crate::link::{Result, buffer};
use crate::replica::MAX_TRANSFER;
use crate::shape::pieces;
use crate::volume::Volume;

impl Volume {
    pub fn look_after_disk(&self) {
        if self.replica.failure().is_some() {
            return;
        }
        let outcome = self.shield.run(|| {
            self.replica.check_intact()?;
            self.add_checksums()?;
            self.recover_alone()
        });
        if let Err(failure) = outcome {
            tracing::debug!("the upkeep will be tried again: {failure}");
        }
    }

    /// For data that was on the disk before it had checksums.
    fn add_checksums(&self) -> Result<()> {
        let mut last_stored = rmi::now();
        while let Some(range) = self.replica.next_to_sum() {
            let turn = self.order.write(range.clone());
            self.replica.sum(range)?;
            drop(turn);
            let is_over = self.stop.is_cancelled() || self.replica.next_to_sum().is_none();
            if is_over || rmi::now() >= last_stored + self.settings.timeout {
                self.replica.store_summed()?;
                last_stored = rmi::now();
            }
            if is_over {
                break;
            }
            rmi::yield_now();
        }
        Ok(())
    }

    /// Gives checksums to the blocks that a crash left half written. A catch-up does that too.
    fn recover_alone(&self) -> Result<()> {
        for region in self.replica.interrupted().ones() {
            for range in pieces(self.replica.shape.bytes_of(region), MAX_TRANSFER as u64) {
                if self.stop.is_cancelled() || self.mirroring().is_some() {
                    return Ok(());
                }
                let mut data = buffer(range.end - range.start)?;
                self.as_owner(None, || {
                    let _turn = self.order.write(range.clone());
                    self.read_and_repair(range.start, &mut data)
                })?;
            }
            self.replica.set_recovered(region);
        }
        Ok(())
    }
}
