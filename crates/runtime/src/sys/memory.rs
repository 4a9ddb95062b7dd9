//! Lazily committed memory, and guards in it.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::OnceLock;
use std::{fs, io, ptr};

use rustix::mm::{self, Advice, MapFlags, MprotectFlags, ProtFlags};
pub(crate) use rustix::param::page_size;

/// From `linux/mman.h`, since Linux 6.13. rustix does not know it.
const MADV_GUARD_INSTALL: libc::c_int = 102;

/// Has all OS threads that start later share one heap. glibc otherwise reserves 64 MiB of address
/// space for each, which can use up a limit on it. Never parks.
pub fn share_one_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes no pointers, and changes the setting under the allocator's lock.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// Anonymous memory, unmapped on drop.
pub(crate) struct Mapping(Range<usize>);

impl Mapping {
    pub(crate) fn new(bytes: usize) -> io::Result<Self> {
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::STACK;
        // SAFETY: a new mapping at an address of the kernel's choice overlaps nothing.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), bytes, rights, flags) }?;
        // A huge page would commit many stacks at the first touch of one. This fails only where
        // the kernel has no huge pages.
        // SAFETY: the range is the new mapping, and this advice changes none of its bytes.
        let _ = unsafe { mm::madvise(start, bytes, Advice::LinuxNoHugepage) };
        let start = start.expose_provenance();
        Ok(Self(start..start + bytes))
    }

    pub(crate) fn addresses(&self) -> Range<usize> {
        self.0.clone()
    }

    /// Makes any access to `pages` fault.
    ///
    /// # Safety
    /// The pages are part of this mapping, and nothing uses them.
    pub(crate) unsafe fn guard(&self, pages: Range<usize>) -> io::Result<()> {
        let start = ptr::with_exposed_provenance_mut(pages.start);
        // Locked memory refuses guard regions, so `mprotect` backs them up on any kernel.
        // SAFETY: the caller gives up the pages.
        unsafe {
            if !has_guard_regions() || libc::madvise(start, pages.len(), MADV_GUARD_INSTALL) != 0 {
                mm::mprotect(start, pages.len(), MprotectFlags::empty())?;
            }
        }
        Ok(())
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let start = ptr::with_exposed_provenance_mut(self.0.start);
        // SAFETY: the range is ours, and each stack that was carved from it kept it alive (invariant 5).
        let _ = unsafe { mm::munmap(start, self.0.len()) };
    }
}

/// Whether guards can be installed without splitting a mapping.
///
/// Emulators accept advice that they ignore, so this checks that a guard really faults.
pub(crate) fn has_guard_regions() -> bool {
    static WORKS: OnceLock<bool> = OnceLock::new();
    *WORKS.get_or_init(|| {
        let Ok(page) = Mapping::new(page_size()) else {
            return false;
        };
        let start = ptr::with_exposed_provenance_mut::<libc::c_void>(page.0.start);
        // SAFETY: the page is ours. Only the kernel reads it, as an empty path or with a fault.
        unsafe {
            libc::madvise(start, page.0.len(), MADV_GUARD_INSTALL) == 0
                && libc::access(start.cast(), libc::F_OK) == -1
                && io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT)
        }
    })
}

/// The number of mappings that this process has, and `vm.max_map_count`.
pub(crate) fn mappings_and_limit() -> Option<(usize, usize)> {
    use std::io::BufRead;
    let limit = fs::read_to_string("/proc/sys/vm/max_map_count").ok()?;
    // Line by line, since a large buffer may itself need a mapping.
    let maps = io::BufReader::new(fs::File::open("/proc/self/maps").ok()?);
    let used = maps.split(b'\n').map_while(Result::ok).count();
    Some((used, limit.trim().parse().ok()?))
}

/// The bytes from the lowest page of `addresses` that is in memory to their end, in whole pages.
/// They need not be mapped.
pub(crate) fn resident_from_top(addresses: Range<usize>) -> usize {
    let mut pages = vec![0u8; addresses.len().div_ceil(page_size())];
    let start = ptr::without_provenance_mut(addresses.start);
    // SAFETY: the kernel writes a byte for each page, and does not touch the pages.
    unsafe { libc::mincore(start, addresses.len(), pages.as_mut_ptr()) };
    pages.iter().skip_while(|&&page| page & 1 == 0).count() * page_size()
}
