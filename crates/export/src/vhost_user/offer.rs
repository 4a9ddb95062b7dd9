//! What a guest is told of its disk.

use std::io;
use std::mem::offset_of;

use rmi_block::block::Info;
use vhost::vhost_user::{VhostUserProtocolFeatures, VhostUserVirtioFeatures};
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_BLK_SIZE, VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_MQ,
    VIRTIO_BLK_F_RO, VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_F_SIZE_MAX, VIRTIO_BLK_F_TOPOLOGY,
    VIRTIO_BLK_F_WRITE_ZEROES, VIRTIO_BLK_ID_BYTES, virtio_blk_config,
};
use virtio_bindings::virtio_config::VIRTIO_F_VERSION_1;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};

use crate::engine::{Export, LONGEST_PAYLOAD, invalid};

/// The protocol numbers queues with a byte. QEMU asks for one for each of the guest's CPUs.
pub(super) const QUEUES: u16 = 256;
/// Of one discard or write of zeroes.
pub(super) const MOST_RANGES: u32 = 32;
const LONGEST_RANGE: u32 = 1 << 30;
/// With its header and its status, a request then fits QEMU's default queue.
const ADVISED_SEGMENTS: u32 = 126;
/// A request is then no longer than the engine takes.
const ADVISED_SEGMENT_BYTES: u32 = LONGEST_PAYLOAD as u32 / ADVISED_SEGMENTS.next_power_of_two();

pub(super) struct Offer {
    pub(super) export: Export,
    pub(super) info: Info,
    pub(super) serial: [u8; VIRTIO_BLK_ID_BYTES as usize],
}

pub(super) const PROTOCOL_FEATURES: VhostUserProtocolFeatures = VhostUserProtocolFeatures::MQ
    .union(VhostUserProtocolFeatures::CONFIG)
    .union(VhostUserProtocolFeatures::INFLIGHT_SHMFD)
    .union(VhostUserProtocolFeatures::CONFIGURE_MEM_SLOTS)
    .union(VhostUserProtocolFeatures::REPLY_ACK);

impl Offer {
    pub(super) fn new(export: Export, serial: Option<String>) -> io::Result<Self> {
        let info = export.check_sectors("vhost-user", 1 << 16)?;
        let mut offer = Self {
            export,
            info,
            serial: Default::default(),
        };
        let most = offer.serial.len();
        let serial =
            serial.unwrap_or_else(|| info.id.to_string().replace('-', "")[..most].to_owned());
        if !(1..=most).contains(&serial.len())
            || !serial.bytes().all(|byte| matches!(byte, b' '..=b'~'))
        {
            return Err(invalid(format!(
                "the serial number {serial:?} must be 1 to {most} printable ASCII characters"
            )));
        }
        offer.serial[..serial.len()].copy_from_slice(serial.as_bytes());
        Ok(offer)
    }

    pub(super) fn features(&self) -> u64 {
        let always = [
            VIRTIO_F_VERSION_1,
            VIRTIO_RING_F_EVENT_IDX,
            VIRTIO_RING_F_INDIRECT_DESC,
            VIRTIO_BLK_F_SEG_MAX,
            VIRTIO_BLK_F_SIZE_MAX,
            VIRTIO_BLK_F_BLK_SIZE,
            VIRTIO_BLK_F_TOPOLOGY,
            VIRTIO_BLK_F_MQ,
            // Even if flushes fail. Without it, the guest would take every write to be durable.
            VIRTIO_BLK_F_FLUSH,
        ];
        let changes: &[u32] = match self.info.read_only {
            true => &[VIRTIO_BLK_F_RO],
            false => &[VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_WRITE_ZEROES],
        };
        let control = VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits();
        always
            .iter()
            .chain(changes)
            .fold(control, |features, bit| features | 1 << bit)
    }

    /// Fails if the VMM has chosen what is not offered, as one does whose last server had other settings.
    pub(super) fn check_features(&self, chosen: u64) -> io::Result<()> {
        let stray = chosen & !self.features();
        let was = if stray & 1 << VIRTIO_BLK_F_RO != 0 {
            "read-only"
        } else if stray & (1 << VIRTIO_BLK_F_DISCARD | 1 << VIRTIO_BLK_F_WRITE_ZEROES) != 0 {
            "writable"
        } else if stray != 0 {
            return Err(invalid(format!(
                "it chose the features {stray:#x}, which this disk does not have"
            )));
        } else {
            return Ok(());
        };
        Err(invalid(format!(
            "its guest's disk was {was}; serve it as before, or restart the VM"
        )))
    }

    /// The device's configuration space.
    pub(super) fn config(&self) -> [u8; 256] {
        let (mut bytes, info) = ([0; 256], &self.info);
        let blocks_preferred = info.preferred_block_size / info.block_size;
        macro_rules! put {
            ($($field:ident: $value:expr,)*) => {$(
                let value = $value.to_le_bytes();
                bytes[offset_of!(virtio_blk_config, $field)..][..value.len()].copy_from_slice(&value);
            )*};
        }
        put! {
            capacity: info.size / u64::from(Export::SECTOR),
            size_max: ADVISED_SEGMENT_BYTES,
            seg_max: ADVISED_SEGMENTS,
            blk_size: info.block_size,
            physical_block_exp: blocks_preferred.ilog2() as u8,
            min_io_size: blocks_preferred as u16,
            wce: 1u8,
            num_queues: QUEUES,
            max_discard_sectors: LONGEST_RANGE / Export::SECTOR,
            max_discard_seg: MOST_RANGES,
            discard_sector_alignment: info.preferred_block_size / Export::SECTOR,
            max_write_zeroes_sectors: LONGEST_RANGE / Export::SECTOR,
            max_write_zeroes_seg: MOST_RANGES,
            write_zeroes_may_unmap: 1u8,
        }
        bytes
    }
}
