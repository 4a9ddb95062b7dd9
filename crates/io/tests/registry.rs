//! The registry of I/O memory. It belongs to the process, so each test has one to itself.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::io;
use std::ptr::NonNull;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use rmi_io::raw::{Domain, Region, Registrar, origin};
use rmi_io::{Bufs, IoBuf};
use rmi_testkit::alone;

/// Keys are addresses. It refuses more than `room` regions.
#[derive(Clone)]
struct Adapter {
    regions: Arc<Mutex<BTreeMap<u64, usize>>>,
    room: Arc<AtomicUsize>,
}

impl Adapter {
    fn with_room(room: usize) -> Self {
        Self {
            regions: Arc::default(),
            room: Arc::new(room.into()),
        }
    }

    fn bytes(&self) -> usize {
        self.regions.lock().unwrap().values().sum()
    }
}

impl Registrar for Adapter {
    fn register(&mut self, start: NonNull<u8>, len: usize) -> io::Result<u64> {
        let (mut regions, key) = (self.regions.lock().unwrap(), start.addr().get() as u64);
        if regions.len() >= self.room.load(SeqCst) {
            return Err(io::Error::other("the adapter is full"));
        }
        assert_eq!(regions.insert(key, len), None);
        Ok(key)
    }

    fn unregister(&mut self, _: NonNull<u8>, len: usize, key: u64) {
        assert_eq!(self.regions.lock().unwrap().remove(&key), Some(len));
    }
}

#[test]
fn every_domain_has_a_key_for_memory_from_before_and_after_it() {
    alone(|| {
        let before = IoBuf::new(4096);
        let adapters = [Adapter::with_room(9), Adapter::with_room(9)];
        let domains = adapters
            .clone()
            .map(|adapter| Domain::attach(adapter).unwrap());
        let mut after = IoBuf::new(8192);
        let lent = after.bufs_mut().split_at(100).1;
        for part in [before.bufs().split_at(512).1, lent.as_bufs()] {
            let region = origin(part).unwrap();
            let start = region.start().addr().get();
            assert!(start.is_multiple_of(2 << 20));
            for domain in &domains {
                assert_eq!(region.key(domain), Some(start as u64));
                assert_eq!(
                    domain.find_key(part.as_slice().unwrap()),
                    Some(start as u64)
                );
            }
        }
        assert!(origin(Bufs::from(b"plain")).is_none());
        assert_eq!(domains[0].find_key(b"plain"), None);
        drop(domains);
        assert_eq!(adapters.map(|adapter| adapter.bytes()), [0, 0]);
    });
}

#[test]
fn a_refused_registration_is_undone_everywhere() {
    alone(|| {
        let _regions = [IoBuf::new(4096), IoBuf::new(8192)];
        let (roomy, tight) = (Adapter::with_room(9), Adapter::with_room(1));
        let _roomy = Domain::attach(roomy.clone()).unwrap();
        assert!(Domain::attach(tight.clone()).is_err());
        assert_eq!(tight.bytes(), 0);

        tight.room.store(2, SeqCst);
        let _tight = Domain::attach(tight.clone()).unwrap();
        let error = IoBuf::try_new(1 << 20).unwrap_err().to_string();
        assert!(error.contains("the adapter is full"), "{error}");
        assert_eq!((roomy.bytes(), tight.bytes()), (4 << 20, 4 << 20));
    });
}

#[test]
fn foreign_memory_is_registered_while_its_region_lives() {
    alone(|| {
        let (adapter, mut heap) = (Adapter::with_room(9), vec![0u8; 8192]);
        let domain = Domain::attach(adapter.clone()).unwrap();
        let start = NonNull::new(heap.as_mut_ptr()).unwrap();
        // SAFETY: the vector outlives the region.
        let region = unsafe { Region::foreign(start, 4096) }.unwrap();
        assert_eq!(
            domain.find_key(&heap[10..4096]),
            Some(start.addr().get() as u64)
        );
        assert_eq!(domain.find_key(&heap[10..4097]), None);
        drop(region);
        assert_eq!((adapter.bytes(), domain.find_key(&heap[..1])), (0, None));
    });
}

#[test]
fn the_pool_reuses_memory_and_gives_back_a_peak() {
    alone(|| {
        let adapter = Adapter::with_room(999);
        let _domain = Domain::attach(adapter.clone()).unwrap();
        let take =
            |count| Vec::from_iter((0..count).map(|_| IoBuf::try_unzeroed(1 << 16).unwrap()));
        (0..100).for_each(|_| drop(take(32)));
        assert_eq!(adapter.bytes(), 2 << 20);
        let peak = take(3200);
        assert_eq!(adapter.bytes(), 200 << 20);
        drop(peak);
        assert_eq!(adapter.bytes(), 64 << 20);
    });
}
