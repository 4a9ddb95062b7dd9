//! The control messages of one VMM. They come on an OS thread, since the `vhost` crate blocks.
//!
//! A running queue has its own copy of all that it uses. So a message that changes any of that stops
//! the queue, makes the change, and starts it again.

use std::fs::File;
use std::io;
use std::sync::Arc;

use rmi_sync::Semaphore;
use vhost::VhostUserMemoryRegionBase;
use vhost::vhost_user::message::{
    VhostTransferStateDirection, VhostTransferStatePhase, VhostUserConfigFlags, VhostUserInflight,
    VhostUserLog, VhostUserMemoryRegion, VhostUserShMemConfig, VhostUserSharedMsg,
    VhostUserSingleMemoryRegion, VhostUserVringAddrFlags, VhostUserVringState,
};
use vhost::vhost_user::{
    Error, GpuBackend, Result, VhostUserBackendReqHandlerMut, VhostUserProtocolFeatures,
    VhostUserVirtioFeatures,
};
use virtio_bindings::virtio_blk::VIRTIO_BLK_F_FLUSH;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use virtio_queue::{Queue, QueueState, QueueT};

use super::inflight::Record;
use super::memory::{MOST_REGIONS, Memory};
use super::offer::{Offer, PROTOCOL_FEATURES, QUEUES};
use super::queue::{Events, Setup, Started};
use crate::engine::{Engine, invalid};

const LARGEST_QUEUE: u16 = 1 << 15;

/// What the VMM has said of one queue.
#[derive(Default)]
struct Slot {
    size: u16,
    /// Of the descriptors, the available ring and the used one, in the VMM's address space.
    addresses: Option<[u64; 3]>,
    position: u16,
    events: Events,
    is_kicked: bool,
    is_enabled: bool,
    started: Option<Started>,
    has_run: bool,
}

impl Slot {
    /// `None` unless the VMM wants the queue to run.
    fn addresses_if_due(&self, features: u64) -> Option<[u64; 3]> {
        let needs_enabling = features & VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits() != 0;
        self.addresses
            .filter(|_| self.is_kicked && (self.is_enabled || !needs_enabling))
    }
}

pub(super) struct Session {
    engine: Arc<Engine>,
    offer: Arc<Offer>,
    client: String,
    /// The reactor of queue 0. The others follow in turn.
    first_reactor: usize,
    features: u64,
    memory: Memory,
    record: Option<Record>,
    slots: Vec<Slot>,
    /// Each running queue has one of its `QUEUES` permits.
    pub(super) queue_permits: Arc<Semaphore>,
    /// The VMM has begun from the beginning. See [`connection`](super::connection).
    pub(super) has_owner: bool,
}

fn unsupported<T>() -> Result<T> {
    Err(Error::InvalidOperation("this server has not offered that"))
}

impl Session {
    pub(super) fn new(
        engine: Arc<Engine>,
        offer: Arc<Offer>,
        client: String,
        first_reactor: usize,
    ) -> Self {
        Self {
            engine,
            offer,
            client,
            first_reactor,
            features: 0,
            memory: Memory::default(),
            record: None,
            slots: Vec::new(),
            queue_permits: Arc::new(Semaphore::new(QUEUES.into())),
            has_owner: false,
        }
    }

    /// Whether a queue has never run, only because its rings are not in the memory that has been shared.
    pub(super) fn lacks_memory(&self) -> bool {
        let lacks = |slot: &Slot| !slot.has_run && slot.addresses_if_due(self.features).is_some();
        self.slots.iter().any(lacks)
    }

    fn stop(&mut self, index: usize) -> io::Result<()> {
        let slot = &mut self.slots[index];
        if let Some(started) = slot.started.take() {
            slot.position = started.stop()?;
        }
        Ok(())
    }

    /// Starts a queue, if the VMM has said all that it takes.
    fn start(&mut self, index: usize) -> io::Result<()> {
        let slot = &mut self.slots[index];
        let addresses = slot.addresses_if_due(self.features);
        // A VMM changes a region by removing it and adding another, so a ring may be missing for a while.
        let Some([Some(table), Some(available), Some(used)]) =
            addresses.map(|it| it.map(|at| self.memory.translate(at)))
        else {
            return Ok(());
        };
        let state = QueueState {
            max_size: LARGEST_QUEUE,
            next_avail: slot.position,
            next_used: 0,
            event_idx_enabled: self.features & 1 << VIRTIO_RING_F_EVENT_IDX != 0,
            size: slot.size,
            ready: true,
            desc_table: table.0,
            avail_ring: available.0,
            used_ring: used.0,
        };
        let queue = Queue::try_from(state)
            .map_err(|error| invalid(format!("queue {index} is malformed: {error}")))?;
        if !queue.is_valid(&self.memory.guest) {
            return Err(invalid(format!(
                "queue {index} reaches outside the guest's memory"
            )));
        }
        let setup = Setup {
            name: format!("vhost-user queue {index} of {}", self.client),
            offer: Arc::clone(&self.offer),
            memory: self.memory.guest.clone(),
            queue,
            record: self
                .record
                .as_ref()
                .map(|record| record.queue(index as u16, slot.size))
                .transpose()?,
            events: slot.events.clone(),
            writes_through: self.features & 1 << VIRTIO_BLK_F_FLUSH == 0,
        };
        let reactor = (self.first_reactor + index) % self.engine.runtime.reactors();
        let permit = self.queue_permits.acquire().into_owned(&self.queue_permits);
        slot.started = Some(Started::new(&self.engine, reactor, setup, permit)?);
        slot.has_run = true;
        Ok(())
    }

    fn change_queue<T>(
        &mut self,
        index: impl Into<u32>,
        change: impl FnOnce(&mut Slot) -> io::Result<T>,
    ) -> Result<T> {
        let index = index.into() as usize;
        let apply = || {
            if index >= QUEUES.into() {
                return Err(invalid(format!(
                    "it named queue {index}, but there are {QUEUES}"
                )));
            }
            self.slots
                .resize_with(self.slots.len().max(index + 1), Slot::default);
            self.stop(index)?;
            let value = change(&mut self.slots[index])?;
            self.start(index).map(|()| value)
        };
        apply().map_err(Error::ReqHandlerError)
    }

    fn change_all(&mut self, change: impl FnOnce(&mut Self) -> io::Result<()>) -> Result<()> {
        let apply = || {
            (0..self.slots.len()).try_for_each(|index| self.stop(index))?;
            change(self)?;
            (0..self.slots.len()).try_for_each(|index| self.start(index))
        };
        apply().map_err(Error::ReqHandlerError)
    }

    fn set_event(
        &mut self,
        index: u8,
        fd: Option<File>,
        field: fn(&mut Events) -> &mut Option<Arc<File>>,
    ) -> Result<()> {
        self.change_queue(index, |slot| {
            *field(&mut slot.events) = fd.map(Arc::new);
            Ok(())
        })
    }
}

/// Waits for the requests that are running.
impl Drop for Session {
    fn drop(&mut self) {
        (0..self.slots.len()).for_each(|index| drop(self.stop(index)));
    }
}

impl VhostUserBackendReqHandlerMut for Session {
    fn set_owner(&mut self) -> Result<()> {
        self.has_owner = true;
        Ok(())
    }

    fn reset_owner(&mut self) -> Result<()> {
        self.reset_device()
    }

    fn reset_device(&mut self) -> Result<()> {
        self.change_all(|session| {
            session.slots.clear();
            session.record = None;
            Ok(())
        })
    }

    fn get_features(&mut self) -> Result<u64> {
        Ok(self.offer.features())
    }

    fn set_features(&mut self, features: u64) -> Result<()> {
        self.change_all(|session| {
            session.features = features;
            session.offer.check_features(features)
        })
    }

    fn get_protocol_features(&mut self) -> Result<VhostUserProtocolFeatures> {
        Ok(PROTOCOL_FEATURES)
    }

    fn set_protocol_features(&mut self, _: u64) -> Result<()> {
        Ok(())
    }

    fn get_queue_num(&mut self) -> Result<u64> {
        Ok(QUEUES.into())
    }

    fn get_config(&mut self, offset: u32, size: u32, _: VhostUserConfigFlags) -> Result<Vec<u8>> {
        let config = self.offer.config();
        let part = config.get(offset as usize..offset as usize + size as usize);
        part.map(Vec::from).ok_or(Error::InvalidParam)
    }

    /// No field can be written, but a guest that tries has done no harm.
    fn set_config(&mut self, _: u32, _: &[u8], _: VhostUserConfigFlags) -> Result<()> {
        Ok(())
    }

    fn get_max_mem_slots(&mut self) -> Result<u64> {
        Ok(MOST_REGIONS as u64)
    }

    fn set_mem_table(
        &mut self,
        regions: &[VhostUserMemoryRegion],
        files: Vec<File>,
        _: Option<bool>,
    ) -> Result<Option<Vec<VhostUserMemoryRegionBase>>> {
        self.change_all(|session| {
            session.memory = Memory::default();
            regions
                .iter()
                .zip(files)
                .try_for_each(|(region, file)| session.memory.add(region, file))
        })?;
        Ok(None)
    }

    fn add_mem_region(
        &mut self,
        region: &VhostUserSingleMemoryRegion,
        file: File,
        _: Option<bool>,
    ) -> Result<Option<VhostUserMemoryRegionBase>> {
        self.change_all(|session| session.memory.add(region, file))?;
        Ok(None)
    }

    fn remove_mem_region(&mut self, region: &VhostUserSingleMemoryRegion) -> Result<()> {
        self.change_all(|session| session.memory.remove(region))
    }

    fn get_inflight_fd(&mut self, shape: &VhostUserInflight) -> Result<(VhostUserInflight, File)> {
        Record::allocate(shape).map_err(Error::ReqHandlerError)
    }

    fn set_inflight_fd(&mut self, shape: &VhostUserInflight, file: File) -> Result<()> {
        self.change_all(|session| {
            session.record = Some(Record::open(shape, file, &session.offer.info)?);
            Ok(())
        })
    }

    fn set_vring_num(&mut self, index: u32, size: u32) -> Result<()> {
        self.change_queue(index, |slot| {
            slot.size = size
                .try_into()
                .map_err(|_| invalid(format!("a queue cannot hold {size} requests")))?;
            Ok(())
        })
    }

    fn set_vring_addr(
        &mut self,
        index: u32,
        _: VhostUserVringAddrFlags,
        table: u64,
        used: u64,
        available: u64,
        _: u64,
    ) -> Result<()> {
        self.change_queue(index, |slot| {
            slot.addresses = Some([table, available, used]);
            Ok(())
        })
    }

    fn set_vring_base(&mut self, index: u32, base: u32) -> Result<()> {
        self.change_queue(index, |slot| {
            slot.position = base as u16;
            Ok(())
        })
    }

    /// This is how the protocol stops a queue.
    fn get_vring_base(&mut self, index: u32) -> Result<VhostUserVringState> {
        self.change_queue(index, |slot| {
            (slot.is_kicked, slot.events.kick) = (false, None);
            Ok(VhostUserVringState::new(index, slot.position.into()))
        })
    }

    fn set_vring_kick(&mut self, index: u8, kick: Option<File>) -> Result<()> {
        self.change_queue(index, |slot| {
            kick.iter()
                .try_for_each(|kick| rustix::io::ioctl_fionbio(kick, true))?;
            (slot.is_kicked, slot.events.kick) = (true, kick.map(Arc::new));
            Ok(())
        })
    }

    fn set_vring_call(&mut self, index: u8, fd: Option<File>) -> Result<()> {
        self.set_event(index, fd, |events| &mut events.call)
    }

    fn set_vring_err(&mut self, index: u8, fd: Option<File>) -> Result<()> {
        self.set_event(index, fd, |events| &mut events.error)
    }

    fn set_vring_enable(&mut self, index: u32, is_enabled: bool) -> Result<()> {
        self.change_queue(index, |slot| {
            slot.is_enabled = is_enabled;
            Ok(())
        })
    }

    fn set_gpu_socket(&mut self, _: GpuBackend) -> Result<()> {
        unsupported()
    }

    fn get_shared_object(&mut self, _: VhostUserSharedMsg) -> Result<File> {
        unsupported()
    }

    fn set_device_state_fd(
        &mut self,
        _: VhostTransferStateDirection,
        _: VhostTransferStatePhase,
        _: File,
    ) -> Result<Option<File>> {
        unsupported()
    }

    fn check_device_state(&mut self) -> Result<()> {
        unsupported()
    }

    fn get_shmem_config(&mut self) -> Result<VhostUserShMemConfig> {
        unsupported()
    }

    fn set_log_base(&mut self, _: &VhostUserLog, _: File) -> Result<()> {
        unsupported()
    }
}
