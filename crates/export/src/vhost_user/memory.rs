//! The guest's memory, as its VMM shares it.

use std::fs::File;
use std::io;
use std::sync::Arc;

use vhost::vhost_user::message::VhostUserMemoryRegion;
use vm_memory::{FileOffset, GuestAddress, GuestMemoryMmap, GuestRegionMmap, MmapRegion};

use crate::engine::{could_not, invalid};

/// As many as KVM has had slots.
pub(super) const MOST_REGIONS: usize = 509;

#[derive(Default)]
pub(super) struct Memory {
    pub(super) guest: GuestMemoryMmap,
    regions: Vec<VhostUserMemoryRegion>,
}

/// Refuses a file that is too short, since touching what it lacks would end the process.
pub(super) fn map(file: File, offset: u64, len: u64) -> io::Result<MmapRegion> {
    let metadata = file.metadata()?;
    if metadata.is_file()
        && offset
            .checked_add(len)
            .is_none_or(|end| end > metadata.len())
    {
        let size = metadata.len();
        return Err(invalid(format!(
            "it shared {len} bytes at {offset} of a file that has {size}"
        )));
    }
    MmapRegion::from_file(FileOffset::new(file, offset), len as usize).map_err(|error| {
        could_not(
            format_args!("map {len} bytes of its memory, for which `ulimit -v` must leave room"),
            io::Error::other(error),
        )
    })
}

impl Memory {
    pub(super) fn add(&mut self, region: &VhostUserMemoryRegion, file: File) -> io::Result<()> {
        if self.regions.len() >= MOST_REGIONS {
            return Err(invalid(format!(
                "it shared more than {MOST_REGIONS} regions of memory"
            )));
        }
        let mapping = map(file, region.mmap_offset, region.memory_size)?;
        let mapped = GuestRegionMmap::new(mapping, GuestAddress(region.guest_phys_addr));
        let mapped =
            mapped.ok_or_else(|| invalid("a region of its memory passes the last address"))?;
        self.guest = self
            .guest
            .insert_region(Arc::new(mapped))
            .map_err(io::Error::other)?;
        self.regions.push(*region);
        Ok(())
    }

    pub(super) fn remove(&mut self, region: &VhostUserMemoryRegion) -> io::Result<()> {
        let (start, len) = (region.guest_phys_addr, region.memory_size);
        self.guest = self
            .guest
            .remove_region(GuestAddress(start), len)
            .map_err(io::Error::other)?
            .0;
        self.regions.retain(|it| it.guest_phys_addr != start);
        Ok(())
    }

    /// The guest's address for one of the VMM's, in which it gives the places of the rings.
    pub(super) fn translate(&self, address: u64) -> Option<GuestAddress> {
        self.regions.iter().find_map(|region| {
            let within = address
                .checked_sub(region.user_addr)
                .filter(|&it| it < region.memory_size)?;
            Some(GuestAddress(region.guest_phys_addr + within))
        })
    }
}
