//! What the process holds.

use std::fs;

use rmi_testkit::allocations::Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    descriptors: u64,
    heap_kib: u64,
    resident_kib: u64,
}

impl Footprint {
    pub const MOST: Self = Self {
        descriptors: u64::MAX,
        heap_kib: u64::MAX,
        resident_kib: u64::MAX,
    };

    pub fn now() -> Self {
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let mut resident = status.split_once("VmRSS:").unwrap().1.split_whitespace();
        Self {
            descriptors: fs::read_dir("/proc/self/fd").unwrap().count() as u64,
            heap_kib: ALLOCATOR.bytes() >> 10,
            resident_kib: resident.next().unwrap().parse().unwrap(),
        }
    }

    /// A leak raises the least of many samples, and a clean-up that is still under way does not.
    pub fn least(self, other: Self) -> Self {
        Self {
            descriptors: self.descriptors.min(other.descriptors),
            heap_kib: self.heap_kib.min(other.heap_kib),
            resident_kib: self.resident_kib.min(other.resident_kib),
        }
    }

    /// The margins are for pools that keep their peak size, and are the same for a run of any length.
    pub fn assert_no_growth_since(self, early: Self) {
        let is_level = self.descriptors <= early.descriptors
            && self.heap_kib <= early.heap_kib + 512
            && self.resident_kib <= early.resident_kib + (32 << 10);
        assert!(is_level, "grown from {early:?} to {self:?}");
    }
}
