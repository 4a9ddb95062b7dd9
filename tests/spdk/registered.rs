//! SPDK calls threads.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use rmi::block::{
    BlockDevice, DeviceId, ErrorKind, Fault, Info, MemoryDevice, Operation, Result, WriteOptions,
    conformance,
};
use rmi::io::{Bufs, BufsMut, IoBuf};
use rmi::spdk::{self, Bdev, Done, Registration, sys};
use rmi::{Builder, CancelToken, Class, Handle};
use rmi_testkit::allocations::Counting;
use serde_json::json;

use crate::rig::*;
use crate::support::*;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// It calls `on_read` first, with the offset.
struct Layer<D, F> {
    base: D,
    size: AtomicU64,
    on_read: F,
}

fn layer<D: BlockDevice, F: Fn(u64)>(base: D, on_read: F) -> Arc<Layer<D, F>> {
    Arc::new(Layer {
        size: base.info().size.into(),
        base,
        on_read,
    })
}

impl<D: BlockDevice, F: Fn(u64) + Send + Sync + 'static> BlockDevice for Layer<D, F> {
    fn info(&self) -> Info {
        let info = self.base.info();
        info.with_id(info.id.derive("layer"))
            .with_size(self.size.load(SeqCst))
            .with_max_transfer(64 << 10)
    }

    fn read(&self, offset: u64, into: BufsMut<'_>) -> Result<()> {
        assert!(into.len() <= 64 << 10);
        (self.on_read)(offset);
        self.base.read(offset, into)
    }

    fn write(&self, offset: u64, from: Bufs<'_>, options: WriteOptions) -> Result<()> {
        assert!(from.len() <= 64 << 10);
        self.base.write(offset, from, options)
    }

    fn flush(&self) -> Result<()> {
        self.base.flush()
    }
}

#[test]
fn a_device_conforms_through_spdk_and_keeps_its_id() {
    run_spdk(|| {
        let device = faulty("disk");
        Registration::new("disk")
            .register(Arc::clone(&device))
            .unwrap();
        let bdev = Bdev::open(&DeviceId::from_name("disk").to_string()).unwrap();
        assert_eq!((bdev.name(), bdev.info()), ("disk", device.info()));
        conformance::check(&bdev).assert_passed();
        let crash = |bdev| (device.cut_power().unwrap(), device.restore_power(), bdev).2;
        conformance::check_durability(bdev, crash).assert_passed();

        let refusal = |name, device| Registration::new(name).register(device).unwrap_err();
        assert_mentions(refusal("disk", faulty("other")), &["another has its name"]);
        assert_mentions(refusal("other", faulty("disk")), &["another has its id"]);
        assert_mentions(refusal("", faulty("other")), &["not empty"]);
        Registration::new("bytes")
            .register(MemoryDevice::new(1 << 20, 1).unwrap())
            .unwrap();
        assert_eq!(Bdev::open("bytes").unwrap().info().block_size, 512);
    });
}

#[test]
fn it_stacks_over_and_under_spdks_own_and_goes_with_its_base() {
    run_spdk(|| {
        malloc("base", 12);
        let base = Bdev::open("base").unwrap();
        let registration = Registration::new("middle").base(&base);
        let middle = layer(base, |_| ());
        registration.register(Arc::clone(&middle)).unwrap();
        assert_eq!(Bdev::open("base").unwrap_err().kind(), ErrorKind::Busy);
        rpc(
            "bdev_passthru_create",
            json!({ "name": "top", "base_bdev_name": "middle" }),
        );
        let top = Bdev::open("top").unwrap();
        conformance::check(&top).assert_passed();
        assert_eq!(middle.base.bounces(), 0);

        rpc("bdev_malloc_delete", json!({ "name": "base" }));
        yield_until(|| Arc::strong_count(&middle) == 1);
        assert_eq!(read(&top, 0).unwrap_err().kind(), ErrorKind::Offline);
        assert_eq!(rpc("bdev_get_bdevs", json!({})), json!([]));
    });
}

#[test]
fn a_request_through_both_directions_allocates_nothing() {
    run_spdk(|| {
        malloc("base", 1);
        Registration::new("top")
            .register(layer(Bdev::open("base").unwrap(), |_| ()))
            .unwrap();
        let (top, mut block) = (Bdev::open("top").unwrap(), IoBuf::new(4096));
        let mut allocations = || {
            let before = ALLOCATOR.in_process();
            for _ in 0..1000 {
                top.write(0, block.bufs(), WriteOptions::new()).unwrap();
                top.read(0, block.bufs_mut()).unwrap();
            }
            ALLOCATOR.in_process() - before
        };
        allocations();
        assert_eq!((allocations(), top.bounces()), (0, 0));
    });
}

#[test]
fn an_error_keeps_its_kind_and_a_panic_fails_only_its_request() {
    run_spdk(|| {
        let device = faulty("disk");
        Registration::new("disk")
            .register(layer(Arc::clone(&device), |at| assert_ne!(at, 4096)))
            .unwrap();
        let bdev = Bdev::open("disk").unwrap();
        for kind in [
            ErrorKind::NoSpace,
            ErrorKind::Corrupted,
            ErrorKind::ReadOnly,
            ErrorKind::Io,
        ] {
            device.inject(Fault::error(kind).times(1));
            assert_eq!(write(&bdev, 0, 1).unwrap_err().kind(), kind);
        }
        assert_eq!(read(&bdev, 4096).unwrap_err().kind(), ErrorKind::Io);
        assert_eq!(write(&bdev, 0, 2).and(read(&bdev, 0)).unwrap(), 2);
    });
}

#[test]
fn requests_run_on_their_shards_and_wait_past_the_cap() {
    run_spdk(|| {
        static RUNNING: AtomicUsize = AtomicUsize::new(0);
        let on_read = |offset| {
            assert_eq!(rmi::current_reactor(), Some(offset as usize / 4096 % 2));
            assert!(RUNNING.fetch_add(1, SeqCst) < 3);
            rmi::sleep(SHORT / 50);
            RUNNING.fetch_sub(1, SeqCst);
        };
        let class = Class::builder("few")
            .cap(3)
            .build(&Handle::current())
            .unwrap();
        let registration = Registration::new("disk")
            .class(&class)
            .shard(|offset| offset as usize / 4096);
        registration
            .register(layer(faulty("disk"), on_read))
            .unwrap();
        let bdev = &Bdev::open("disk").unwrap();
        rmi::scope(|s| {
            for index in 0..100 {
                s.spawn_on(index / 50, move || {
                    assert_eq!(read(bdev, index as u64 * 4096).unwrap(), 0)
                });
            }
        });
    });
}

#[test]
fn a_request_inherits_nothing_from_the_one_before_and_frees_its_class() {
    run_spdk(|| {
        rmi::thread_local!(static IS_USED: Cell<bool> = Cell::new(false));
        let on_read = |offset| {
            let token = CancelToken::current();
            assert!(!IS_USED.replace(true) && !token.is_cancelled());
            if offset > 0 {
                token.cancel();
            }
        };
        for cap in [1, 64] {
            let name = format!("disk{cap}");
            let class = Class::builder(&name).cap(cap);
            let class = class.build(&Handle::current()).unwrap();
            let device = layer(MemoryDevice::new(1 << 20, 512).unwrap(), on_read);
            let registration = Registration::new(&name).class(&class);
            registration.register(device).unwrap();
            let bdev = Bdev::open(&name).unwrap();
            for round in 0..1000 {
                assert_eq!(read(&bdev, u64::from(round % 5 == 0) * 4096).unwrap(), 0);
            }
            for reactor in 0..2 {
                read(&bdev, 0).unwrap();
                // Each waits for all the others, so the whole class has to be free.
                let all = Arc::new(rmi::sync::Barrier::new(cap));
                let start = |_| {
                    let (all, other) = (Arc::clone(&all), Builder::new().class(&class));
                    other.reactor(reactor).spawn(move || all.wait().is_leader())
                };
                let threads = Vec::from_iter((0..cap).map(start));
                let leaders = threads.into_iter().map(|it| it.unwrap().join().unwrap());
                assert_eq!(leaders.filter(|&it| it).count(), 1);
            }
        }
    });
}

#[test]
fn threads_that_wait_for_a_next_request_leave_room_in_their_class() {
    run_spdk(|| {
        for cap in [1, 4, 8] {
            let class = Class::builder(format!("shared{cap}")).cap(cap);
            let class = class.build(&Handle::current()).unwrap();
            let bdevs = Vec::from_iter((0..=cap).map(|index| {
                let name = format!("disk{cap}-{index}");
                let device = MemoryDevice::new(1 << 20, 512).unwrap();
                let registration = Registration::new(&name).class(&class);
                registration.register(device).unwrap();
                Bdev::open(&name).unwrap()
            }));
            for bdev in bdevs.iter().cycle().take(200) {
                assert_eq!(read(bdev, 0).unwrap(), 0);
                let other = Builder::new().class(&class);
                let other = other.reactor(rmi::current_reactor().unwrap());
                assert_eq!(other.try_spawn(|| 7).unwrap().join().unwrap(), 7);
            }
        }
    });
}

#[test]
fn a_reset_cancels_the_requests_in_flight_and_no_later_one() {
    run_spdk(|| {
        let device = faulty("disk");
        Registration::new("disk")
            .register(Arc::clone(&device))
            .unwrap();
        let bdev = Bdev::open("disk").unwrap();
        device.inject(Fault::delay(LONG).on([Operation::Read]).times(2));
        rmi::scope(|s| {
            let stuck = [0, 1].map(|reactor| s.spawn_on(reactor, || read(&bdev, 0)));
            yield_until(|| device.strikes() == 2);
            bdev.reset().unwrap();
            let kinds = stuck.map(|it| it.join().unwrap().unwrap_err().kind());
            assert_eq!(kinds, [ErrorKind::Cancelled; 2]);
        });
        device.inject(Fault::delay(SHORT));
        read(&bdev, 0).unwrap();
    });
}

#[test]
fn an_abort_cancels_one_request_and_a_read_needs_no_buffer() {
    unsafe extern "C" fn on_done(
        request: *mut sys::spdk_bdev_io,
        has_succeeded: bool,
        done: *mut c_void,
    ) {
        // SAFETY: the test passes a `Done<bool>`.
        unsafe {
            (
                sys::spdk_bdev_free_io(request),
                Done::from_raw(done).finish(has_succeeded),
            )
        };
    }
    extern "C" fn ignore(_: sys::spdk_bdev_event_type, _: *mut sys::spdk_bdev, _: *mut c_void) {}
    // SAFETY: all of it is on one reactor, and every request is over before the closing.
    run_spdk(|| unsafe {
        let (device, mut raw) = (faulty("disk"), ptr::null_mut());
        Registration::new("disk")
            .register(Arc::clone(&device))
            .unwrap();
        device.inject(Fault::delay(LONG).within(0..1));
        device.inject(Fault::delay(20 * SHORT).within(512..513));
        assert_eq!(
            sys::spdk_bdev_open_ext(
                c"disk".as_ptr(),
                false,
                Some(ignore),
                ptr::null_mut(),
                &mut raw
            ),
            0
        );
        let (channel, first) = (
            sys::spdk_bdev_get_io_channel(raw),
            std::cell::OnceCell::new(),
        );
        let read = |block| {
            spdk::call_here::<bool>(|done| {
                let done = done.into_raw();
                first.get_or_init(|| done);
                assert_eq!(
                    sys::spdk_bdev_read_blocks(
                        raw,
                        channel,
                        ptr::null_mut(),
                        block,
                        1,
                        Some(on_done),
                        done
                    ),
                    0
                );
            })
        };
        rmi::scope(|s| {
            let reads = [0, 1].map(|block| s.spawn_local(move || read(block).unwrap()));
            yield_until(|| device.strikes() == 2);
            let abort = |done: Done<bool>| {
                sys::spdk_bdev_abort(
                    raw,
                    channel,
                    *first.get().unwrap(),
                    Some(on_done),
                    done.into_raw(),
                );
            };
            spdk::call_here(abort).unwrap();
            assert_eq!(reads.map(|it| it.join().unwrap()), [false, true]);
        });
        sys::spdk_put_io_channel(channel);
        sys::spdk_bdev_close(raw);
    });
}

#[test]
fn it_is_resized_and_its_removal_flushes_and_frees_the_name() {
    run_spdk(|| {
        let device = layer(faulty("disk"), |_| ());
        device.size.store(1 << 20, SeqCst);
        Registration::new("disk")
            .register(Arc::clone(&device))
            .unwrap();
        let bdev = Bdev::open("disk").unwrap();
        device.size.store(2 << 20, SeqCst);
        spdk::resize("disk").unwrap();
        yield_until(|| bdev.info().size == 2 << 20);
        write(&bdev, 1 << 20, 5).unwrap();
        device.size.store(1 << 20, SeqCst);
        assert_eq!(spdk::resize("disk").unwrap_err().kind(), ErrorKind::Busy);

        spdk::unregister("disk").unwrap();
        assert_eq!(
            (
                Arc::strong_count(&device),
                read(device.base.get_ref(), 1 << 20).unwrap()
            ),
            (1, 5)
        );
        assert_eq!(
            spdk::unregister("disk").unwrap_err().kind(),
            ErrorKind::Offline
        );
        device
            .base
            .inject(Fault::error(ErrorKind::NoSpace).on([Operation::Flush]));
        Registration::new("disk").register(device).unwrap();
        assert_eq!(
            spdk::unregister("disk").unwrap_err().kind(),
            ErrorKind::NoSpace
        );
    });
}

#[test]
fn its_requests_are_counted_and_a_dump_names_them_on_both_sides() {
    run_spdk(|| {
        const PLACE: u64 = 64 << 10;
        let gate = Arc::new(rmi::sync::IVar::<()>::new());
        let opened = Arc::clone(&gate);
        let hold = move |offset| {
            if offset == PLACE {
                opened.read();
            }
        };
        Registration::new("disk")
            .register(layer(faulty("disk"), hold))
            .unwrap();
        let (bdev, runtime) = (Bdev::open("disk").unwrap(), Handle::current());
        let reads = || {
            runtime
                .stats()
                .disks
                .into_iter()
                .find(|it| it.operation == "read")
                .unwrap()
        };
        let before = reads();
        rmi::scope(|s| {
            s.spawn(|| bdev.read(PLACE, IoBuf::new(4096).bufs_mut()).unwrap());
            let doing = ["a read of 4096 bytes at 65536 on the bdev \"disk\""];
            while runtime
                .dump()
                .unwrap()
                .threads
                .iter()
                .filter(|it| it.doing == doing)
                .count()
                < 2
            {}
            assert_eq!(reads().in_flight, 1);
            gate.write(()).unwrap();
        });
        let after = reads();
        assert_eq!(
            (&*after.name, &*after.protocol, after.in_flight),
            ("disk", "bdev", 0)
        );
        assert_eq!(
            (after.requests - before.requests, after.bytes - before.bytes),
            (1, 4096)
        );
    });
}
