//! `rmi-vhost-client SOCKET randread|randwrite|fill DEPTH SECONDS` makes requests of 4 KiB, and polls for
//! their answers. It prints one JSON object, whose `value` is the microseconds for each.
//!
//! The `blkio` crate would do this, but it needs a feature of the protocol that SPDK's vhost lacks.

use std::fs::File;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{MemfdFlags, memfd_create};
use vhost::vhost_user::message::VhostUserConfigFlags;
use vhost::vhost_user::{Frontend, VhostUserFrontend};
use vhost::vhost_user::{VhostUserProtocolFeatures, VhostUserVirtioFeatures};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use virtio_bindings::virtio_blk::{VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::{
    VRING_AVAIL_F_NO_INTERRUPT, VRING_DESC_F_NEXT, VRING_DESC_F_WRITE, VRING_USED_F_NO_NOTIFY,
};
use vm_memory::{Bytes, FileOffset, GuestAddress, GuestRegionMmap, VolatileMemory};
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

const BLOCK: usize = 4096;
const QUEUE_SIZE: u16 = 128;
/// A request has three descriptors.
const MOST_DEPTH: usize = QUEUE_SIZE as usize / 3;

// Places in the shared memory, which begins with the descriptors.
const AVAILABLE: usize = 4096;
const USED: usize = 2 * 4096;
/// For each request, a header and then a status, on a cache line of their own.
const HEADERS: usize = 3 * 4096;
const DATA: usize = 4 * 4096;
const MEMORY: usize = 2 << 20;

/// Starts one queue, and returns the connection and the disk's size in blocks.
fn connect(socket: &str, memory: &GuestRegionMmap, kick: &EventFd) -> Result<(Frontend, u64)> {
    let mut vmm = Frontend::connect(socket, 1)?;
    vmm.set_owner()?;
    let control = VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits();
    let features =
        vmm.get_features()? & (1 << VIRTIO_F_VERSION_1 | 1 << VIRTIO_BLK_F_FLUSH | control);
    let protocol = vmm.get_protocol_features()?;
    vmm.set_protocol_features(protocol & VhostUserProtocolFeatures::CONFIG)?;
    vmm.set_features(features)?;
    let (_, config) = vmm.get_config(0, 8, VhostUserConfigFlags::empty(), &[0; 8])?;
    let sectors = u64::from_le_bytes(config[..].try_into()?);

    let region = VhostUserMemoryRegionInfo::from_guest_region(memory)?;
    vmm.set_mem_table(&[region])?;
    vmm.set_vring_num(0, QUEUE_SIZE)?;
    vmm.set_vring_base(0, 0)?;
    let rings = VringConfigData {
        queue_max_size: QUEUE_SIZE,
        queue_size: QUEUE_SIZE,
        desc_table_addr: region.userspace_addr,
        avail_ring_addr: region.userspace_addr + AVAILABLE as u64,
        used_ring_addr: region.userspace_addr + USED as u64,
        ..VringConfigData::default()
    };
    vmm.set_vring_addr(0, &rings)?;
    vmm.set_vring_kick(0, kick)?;
    vmm.set_vring_call(0, &EventFd::new(EFD_NONBLOCK)?)?;
    vmm.set_vring_enable(0, true)?;
    Ok((vmm, sectors * 512 / BLOCK as u64))
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [socket, pattern, depth, seconds] = &arguments[..] else {
        bail!("usage: rmi-vhost-client SOCKET randread|randwrite|fill DEPTH SECONDS");
    };
    let (depth, time) = (
        depth.parse()?,
        Duration::try_from_secs_f64(seconds.parse()?)?,
    );
    ensure!(
        (1..=MOST_DEPTH).contains(&depth),
        "the depth must be 1 to {MOST_DEPTH}"
    );
    let (kind, data_flags) = match pattern.as_str() {
        "randread" => (VIRTIO_BLK_T_IN, VRING_DESC_F_WRITE),
        "randwrite" | "fill" => (VIRTIO_BLK_T_OUT, 0),
        _ => bail!("there is no pattern {pattern}"),
    };
    let is_fill = pattern == "fill";

    let file = File::from(memfd_create("guest", MemfdFlags::CLOEXEC)?);
    file.set_len(MEMORY as u64)?;
    let region =
        GuestRegionMmap::from_range(GuestAddress(0), MEMORY, Some(FileOffset::new(file, 0)))?;
    let (mapping, kick) = (region.get_mmap(), EventFd::new(EFD_NONBLOCK)?);
    let memory = mapping.as_volatile_slice();
    memory.write_slice(&vec![7; depth * BLOCK], DATA)?;
    memory.store(VRING_AVAIL_F_NO_INTERRUPT as u16, AVAILABLE, Relaxed)?;
    let (_vmm, blocks) = connect(socket, &region, &kick).context("could not connect")?;

    let (mut free, mut random) = (Vec::from_iter(0..depth), fastrand::Rng::with_seed(1));
    let (began, mut sent, mut answered) = (Instant::now(), 0u64, 0u64);
    let place = |count: u64| (count % u64::from(QUEUE_SIZE)) as usize;
    loop {
        let elapsed = began.elapsed();
        let has_ended = if is_fill {
            sent >= blocks
        } else {
            elapsed >= time
        };
        if has_ended && answered == sent {
            break;
        }
        ensure!(
            elapsed < time + Duration::from_secs(30),
            "the server does not answer"
        );
        if !has_ended && !free.is_empty() {
            for slot in free.drain(..) {
                let block = if is_fill {
                    sent % blocks
                } else {
                    random.u64(..blocks)
                };
                let (head, header) = (3 * slot, HEADERS + 64 * slot);
                memory.write_obj(
                    [kind.into(), block * (BLOCK as u64 / 512), u64::MAX],
                    header,
                )?;
                // A guest's driver writes them anew for each request too.
                let buffers = [
                    (header, 16, VRING_DESC_F_NEXT),
                    (DATA + slot * BLOCK, BLOCK, VRING_DESC_F_NEXT | data_flags),
                    (header + 16, 1, VRING_DESC_F_WRITE),
                ];
                for (index, (address, len, flags)) in (head..).zip(buffers) {
                    let rest = len as u64 | u64::from(flags) << 32 | (index as u64 + 1) << 48;
                    memory.write_obj([address as u64, rest], 16 * index)?;
                }
                memory.store(head as u16, AVAILABLE + 4 + 2 * place(sent), Relaxed)?;
                sent += 1;
            }
            memory.store(sent as u16, AVAILABLE + 2, Release)?;
            fence(SeqCst);
            if u32::from(memory.load::<u16>(USED, Relaxed)?) & VRING_USED_F_NO_NOTIFY == 0 {
                kick.write(1)?;
            }
        }
        let used: u16 = memory.load(USED + 2, Acquire)?;
        while answered as u16 != used {
            let slot = memory.load::<u32>(USED + 4 + 8 * place(answered), Relaxed)? as usize / 3;
            let status: u8 = memory.load(HEADERS + 64 * slot + 16, Relaxed)?;
            ensure!(status == 0, "a request has failed with the status {status}");
            free.push(slot);
            answered += 1;
        }
    }
    println!(
        r#"{{"value": {}}}"#,
        began.elapsed().as_secs_f64() * 1e6 / sent as f64
    );
    Ok(())
}
