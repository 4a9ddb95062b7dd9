//! The guest's memory by its addresses in this process.
#![allow(unsafe_code)]

use libc::iovec;
use rmi_io::raw::VolatileBufs;
use smallvec::SmallVec;
use vm_memory::{GuestAddress, GuestMemoryBackend, GuestMemoryMmap};

/// Gives `borrow` these ranges of the guest's memory, and returns its answer. Says false if one of them is not
/// within one region.
#[inline]
pub(super) fn lend(
    memory: &GuestMemoryMmap,
    ranges: &[(u64, u32)],
    borrow: impl FnOnce(VolatileBufs<'_>) -> bool,
) -> bool {
    let mut segments = SmallVec::<[iovec; 4]>::new();
    for &(start, len) in ranges.iter().filter(|range| range.1 > 0) {
        let Ok(slice) = memory.get_slice(GuestAddress(start), len as usize) else {
            return false;
        };
        segments.push(iovec {
            iov_base: slice.ptr_guard_mut().as_ptr().cast(),
            iov_len: slice.len(),
        });
    }
    // SAFETY: `memory` keeps its regions mapped for reading and writing. The only references into them are
    // those that `vm-memory` makes to an atomic, within one of its calls.
    borrow(unsafe { VolatileBufs::new(&segments) })
}

/// Starts to fetch a cache line that the guest has written.
#[inline]
pub(super) fn prefetch(memory: &GuestMemoryMmap, address: u64) {
    if let Ok(address) = memory.get_host_address(GuestAddress(address)) {
        rmi_runtime::raw::hosting::prefetch(address.addr());
    }
}
