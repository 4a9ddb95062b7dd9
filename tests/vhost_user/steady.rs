//! A guest that changes a buffer during its request, and a device that would notice.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use rmi::block::{BlockDevice, DeviceId, Info, Result, WriteOptions};
use rmi::io::{Bufs, BufsMut};
use vm_memory::{Bytes, GuestAddress};

use crate::guest::*;
use crate::support::*;

/// It looks at each buffer twice, with a pause between.
pub struct Checksumming;

fn assert_steady(bytes: Bufs<'_>) {
    let before = bytes.to_vec();
    rmi::sleep(SHORT);
    assert!(bytes.to_vec() == before);
}

impl BlockDevice for Checksumming {
    fn info(&self) -> Info {
        Info::new(DeviceId::from_name("checksums"), 1 << 20, 512)
    }

    fn read(&self, _: u64, into: BufsMut<'_>) -> Result<()> {
        assert_steady(into.as_bufs());
        Ok(())
    }

    fn write(&self, _: u64, from: Bufs<'_>, _: WriteOptions) -> Result<()> {
        assert_steady(from);
        Ok(())
    }

    fn flush(&self) -> Result<()> {
        Ok(())
    }
}

/// The guest's disk is a [`Checksumming`].
pub fn assert_changing_buffers_pass(guest: &mut Guest) {
    let (memory, is_over) = (guest.memory.clone(), AtomicBool::new(false));
    let statuses = std::thread::scope(|s| {
        s.spawn(|| {
            for count in (0u64..).take_while(|_| !is_over.load(SeqCst)) {
                memory.store(count, GuestAddress(DATA), SeqCst).unwrap();
            }
        });
        let statuses = [OUT, IN, OUT, IN].map(|kind| guest.call(kind, 0, &[(DATA, 512)]));
        is_over.store(true, SeqCst);
        statuses
    });
    assert_eq!(statuses, [OK; 4]);
}
