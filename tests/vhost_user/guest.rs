//! A VMM and its guest's driver, on an OS thread. It lays out the rings itself.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use vhost::vhost_user::message::{VhostUserConfigFlags, VhostUserHeaderFlag, VhostUserInflight};
use vhost::vhost_user::{Frontend, VhostUserFrontend, VhostUserProtocolFeatures};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use vm_memory::{Bytes, FileOffset, GuestAddress, GuestMemoryBackend, GuestMemoryMmap};
use vmm_sys_util::epoll::{ControlOperation, Epoll, EpollEvent, EventSet};
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

pub const MEMORY: u64 = 16 << 20;
/// Below this are the rings, the headers and the statuses.
pub const DATA: u64 = 1 << 20;
pub const QUEUE_SIZE: u16 = 64;

pub const IN: u32 = 0;
pub const OUT: u32 = 1;
pub const FLUSH: u32 = 4;
pub const GET_ID: u32 = 8;
pub const DISCARD: u32 = 11;
pub const WRITE_ZEROES: u32 = 13;

pub const OK: u8 = 0;
pub const IOERR: u8 = 1;
pub const UNSUPP: u8 = 2;

pub const NEXT: u16 = 1;
pub const WRITABLE: u16 = 2;
pub const INDIRECT: u16 = 4;

pub const HAS_RO: u64 = 1 << 5;
pub const HAS_FLUSH: u64 = 1 << 9;
pub const HAS_EVENT_INDEX: u64 = 1 << 29;

/// An address, a length, flags, and the next one's index.
pub type Descriptor = (u64, u32, u16, u16);

pub struct Guest {
    pub memory: GuestMemoryMmap,
    pub queues: Vec<Queue>,
    pub vmm: Option<Frontend>,
    /// Those that it leaves out of what is offered.
    pub declined: u64,
    pub features: u64,
    record: Option<(VhostUserInflight, File)>,
}

pub struct Queue {
    memory: GuestMemoryMmap,
    base: u64,
    available: u16,
    seen: u16,
    kick: EventFd,
    call: EventFd,
    error: EventFd,
    events: Epoll,
}

impl Guest {
    pub fn new(queues: u64) -> Self {
        let file =
            File::from(rustix::fs::memfd_create("guest", rustix::fs::MemfdFlags::CLOEXEC).unwrap());
        file.set_len(MEMORY).unwrap();
        let range = (
            GuestAddress(0),
            MEMORY as usize,
            Some(FileOffset::new(file, 0)),
        );
        let memory = GuestMemoryMmap::from_ranges_with_files([range]).unwrap();
        let queue = |index: u64| {
            let [kick, call, error] = [(); 3].map(|()| EventFd::new(EFD_NONBLOCK).unwrap());
            let events = Epoll::new().unwrap();
            for event in [&call, &error] {
                events
                    .ctl(
                        ControlOperation::Add,
                        event.as_raw_fd(),
                        EpollEvent::new(EventSet::IN, 0),
                    )
                    .unwrap();
            }
            Queue {
                memory: memory.clone(),
                base: (index + 1) << 16,
                available: 0,
                seen: 0,
                kick,
                call,
                error,
                events,
            }
        };
        Self {
            queues: (0..queues).map(queue).collect(),
            memory,
            vmm: None,
            declined: 0,
            features: 0,
            record: None,
        }
    }

    pub fn region(&self) -> VhostUserMemoryRegionInfo {
        VhostUserMemoryRegionInfo::from_guest_region(self.memory.iter().next().unwrap()).unwrap()
    }

    /// Does what QEMU does, when it first connects and after a server has gone.
    pub fn connect(&mut self, path: &Path) -> vhost::Result<()> {
        self.vmm = None;
        let mut vmm = Frontend::connect(path, self.queues.len() as u64)?;
        vmm.set_owner()?;
        self.features = vmm.get_features()? & !self.declined;
        let protocol = vmm.get_protocol_features()?;
        vmm.set_protocol_features(protocol)?;
        vmm.set_hdr_flags(VhostUserHeaderFlag::NEED_REPLY);
        vmm.set_features(self.features)?;
        if protocol.contains(VhostUserProtocolFeatures::INFLIGHT_SHMFD) {
            if self.record.is_none() {
                let shape = VhostUserInflight::new(0, 0, self.queues.len() as u16, QUEUE_SIZE);
                self.record = Some(vmm.get_inflight_fd(&shape)?);
            }
            let (shape, file) = self.record.as_ref().unwrap();
            vmm.set_inflight_fd(shape, file.as_raw_fd())?;
        }
        let region = self.region();
        vmm.set_mem_table(&[region])?;
        for (index, queue) in self.queues.iter().enumerate() {
            let rings = VringConfigData {
                queue_max_size: QUEUE_SIZE,
                queue_size: QUEUE_SIZE,
                desc_table_addr: region.userspace_addr + queue.base,
                avail_ring_addr: region.userspace_addr + queue.available_ring(),
                used_ring_addr: region.userspace_addr + queue.used_ring(),
                ..VringConfigData::default()
            };
            vmm.set_vring_num(index, QUEUE_SIZE)?;
            vmm.set_vring_base(index, queue.load(queue.used_ring() + 2))?;
            vmm.set_vring_addr(index, &rings)?;
            vmm.set_vring_err(index, &queue.error)?;
            vmm.set_vring_call(index, &queue.call)?;
            vmm.set_vring_kick(index, &queue.kick)?;
            vmm.set_vring_enable(index, true)?;
        }
        self.vmm = Some(vmm);
        Ok(())
    }

    pub fn config(&mut self) -> Vec<u8> {
        let vmm = self.vmm.as_mut().unwrap();
        vmm.get_config(0, 60, VhostUserConfigFlags::empty(), &[0; 60])
            .unwrap()
            .1
    }

    pub fn put(&self, address: u64, bytes: &[u8]) {
        self.memory
            .write_slice(bytes, GuestAddress(address))
            .unwrap();
    }

    pub fn get(&self, address: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.memory
            .read_slice(&mut bytes, GuestAddress(address))
            .unwrap();
        bytes
    }

    /// Makes one request on the first queue, and returns its status.
    pub fn call(&mut self, kind: u32, offset: u64, buffers: &[(u64, u32)]) -> u8 {
        self.queues[0].submit(0, kind, offset, buffers);
        let (head, _, status) = self.queues[0]
            .answer()
            .expect("the queue has been given up");
        assert_eq!(head, 0);
        status
    }

    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> u8 {
        self.put(DATA, bytes);
        self.call(OUT, offset, &[(DATA, bytes.len() as u32)])
    }

    pub fn read(&mut self, offset: u64, len: usize) -> Result<Vec<u8>, u8> {
        self.put(DATA, &vec![0xEE; len]);
        match self.call(IN, offset, &[(DATA, len as u32)]) {
            OK => Ok(self.get(DATA, len)),
            status => Err(status),
        }
    }

    /// Writes and reads back one block.
    #[track_caller]
    pub fn assert_served(&mut self) {
        let bytes = [fastrand::u8(..); 4096];
        assert_eq!(self.write(8192, &bytes), OK);
        assert_eq!(self.read(8192, 4096), Ok(bytes.to_vec()));
    }
}

impl Queue {
    fn available_ring(&self) -> u64 {
        self.base + 0x1000
    }

    fn used_ring(&self) -> u64 {
        self.base + 0x2000
    }

    /// The status follows it.
    pub fn header_of(&self, head: u16) -> u64 {
        self.base + 0x3000 + 32 * u64::from(head)
    }

    pub fn table(&self) -> u64 {
        self.base
    }

    fn load(&self, address: u64) -> u16 {
        self.memory.load(GuestAddress(address), SeqCst).unwrap()
    }

    fn store(&self, address: u64, value: u16) {
        self.memory
            .store(value, GuestAddress(address), SeqCst)
            .unwrap();
    }

    pub fn describe(&self, at: u64, descriptors: &[Descriptor]) {
        for (at, &(address, len, flags, next)) in (at..).step_by(16).zip(descriptors) {
            let bits = u128::from(address)
                | u128::from(len) << 64
                | u128::from(flags) << 96
                | u128::from(next) << 112;
            self.memory
                .write_slice(&bits.to_le_bytes(), GuestAddress(at))
                .unwrap();
        }
    }

    /// The chain for a request, numbered from `first`. Its header and status are those of `head`.
    pub fn chain(
        &self,
        head: u16,
        first: u16,
        kind: u32,
        offset: u64,
        buffers: &[(u64, u32)],
    ) -> Vec<Descriptor> {
        let header = self.header_of(head);
        let bytes = [
            &(u128::from(offset / 512) << 64 | u128::from(kind)).to_le_bytes()[..],
            &[0xFF],
        ]
        .concat();
        self.memory
            .write_slice(&bytes, GuestAddress(header))
            .unwrap();
        let flags = if matches!(kind, IN | GET_ID) {
            NEXT | WRITABLE
        } else {
            NEXT
        };
        let data = buffers.iter().map(|&(address, len)| (address, len, flags));
        let all = [(header, 16, NEXT)]
            .into_iter()
            .chain(data)
            .chain([(header + 16, 1, WRITABLE)]);
        all.zip(first + 1..)
            .map(|((address, len, flags), next)| (address, len, flags, next))
            .collect()
    }

    /// Uses the descriptors from `head` on.
    pub fn submit(&mut self, head: u16, kind: u32, offset: u64, buffers: &[(u64, u32)]) {
        self.describe(
            self.base + 16 * u64::from(head),
            &self.chain(head, head, kind, offset, buffers),
        );
        self.offer(head, 1);
    }

    /// Kicks only if the server has asked for that, with its flag or its event index.
    pub fn offer(&mut self, head: u16, advance: u16) {
        let before = self.available;
        self.store(
            self.available_ring() + 4 + 2 * u64::from(before % QUEUE_SIZE),
            head,
        );
        self.available = before.wrapping_add(advance);
        self.store(self.available_ring() + 2, self.available);
        fence(SeqCst);
        let event = self.load(self.used_ring() + 4 + 8 * u64::from(QUEUE_SIZE));
        // A server uses one of the two, and leaves the other at 0.
        if self.load(self.used_ring()) == 0 && (event == 0 || event == before) {
            self.kick.write(1).unwrap();
        }
    }

    pub fn has_answer(&self) -> bool {
        self.load(self.used_ring() + 2) != self.seen
    }

    /// The head, the bytes written and the status. It waits for an interrupt, so a lost one is a
    /// failure. `None` if the server gives the queue up.
    pub fn answer(&mut self) -> Option<(u16, u32, u8)> {
        self.store(
            self.available_ring() + 4 + 2 * u64::from(QUEUE_SIZE),
            self.seen,
        );
        while !self.has_answer() {
            if self.error.read().is_ok() {
                return None;
            }
            let events = self.events.wait(30_000, &mut [EpollEvent::default()]);
            assert_ne!(events.ok(), Some(0), "no interrupt has come");
            drop(self.call.read());
        }
        let entry = GuestAddress(self.used_ring() + 4 + 8 * u64::from(self.seen % QUEUE_SIZE));
        let [head, written]: [u32; 2] = self.memory.read_obj(entry).unwrap();
        self.seen = self.seen.wrapping_add(1);
        let status = self
            .memory
            .read_obj(GuestAddress(self.header_of(head as u16) + 16))
            .unwrap();
        Some((head as u16, written, status))
    }
}
