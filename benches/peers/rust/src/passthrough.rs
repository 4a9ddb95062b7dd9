//! Random 4 KiB reads through a pass-through bdev over malloc, at depth 32.
//!
//! `bdevperf` cannot load a Rust bdev, so this drives both kinds as it does: from callbacks.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::ptr;
use std::time::{Duration, Instant};

use rmi::block::{BlockDevice, Info, Result, WriteOptions};
use rmi::io::{Bufs, BufsMut, IoBuf};
use rmi::spdk::{self, Bdev, Registration, Spdk, sys};
use serde_json::json;

const BLOCKS: u64 = 16_384;
const DEPTH: usize = 32;

struct PassThrough(Bdev, Info);

impl BlockDevice for PassThrough {
    fn info(&self) -> Info {
        self.1
    }

    fn read(&self, offset: u64, into: BufsMut<'_>) -> Result<()> {
        self.0.read(offset, into)
    }

    fn write(&self, offset: u64, from: Bufs<'_>, options: WriteOptions) -> Result<()> {
        self.0.write(offset, from, options)
    }

    fn flush(&self) -> Result<()> {
        self.0.flush()
    }
}

struct Job {
    descriptor: *mut sys::spdk_bdev_desc,
    channel: *mut sys::spdk_io_channel,
    rng: RefCell<fastrand::Rng>,
    reads: Cell<u64>,
    in_flight: Cell<usize>,
    is_over: Cell<bool>,
}

struct Task<'a>(&'a Job, *mut c_void);

/// # Safety
/// The task and its buffer live until the job has nothing in flight.
unsafe fn submit(task: &Task<'_>) {
    let (Task(job, buffer), argument) = (task, ptr::from_ref(task).cast_mut().cast());
    let block = job.rng.borrow_mut().u64(..BLOCKS);
    // SAFETY: passed on from the caller.
    let status = unsafe {
        sys::spdk_bdev_read_blocks(
            job.descriptor,
            job.channel,
            *buffer,
            block,
            1,
            Some(on_done),
            argument,
        )
    };
    assert_eq!(status, 0);
}

unsafe extern "C" fn on_done(
    request: *mut sys::spdk_bdev_io,
    has_succeeded: bool,
    task: *mut c_void,
) {
    assert!(has_succeeded);
    // SAFETY: `submit` passes its task.
    unsafe {
        sys::spdk_bdev_free_io(request);
        let task = &*task.cast::<Task<'_>>();
        task.0.reads.update(|reads| reads + 1);
        match task.0.is_over.get() {
            true => task.0.in_flight.update(|count| count - 1),
            false => submit(task),
        }
    }
}

extern "C" fn ignore_event(_: sys::spdk_bdev_event_type, _: *mut sys::spdk_bdev, _: *mut c_void) {}

fn drive(time: Duration) -> f64 {
    let mut buffers = [(); DEPTH].map(|()| IoBuf::new(4096));
    // SAFETY: this thread stays on one SPDK thread, and waits until nothing is in flight.
    unsafe {
        let mut descriptor = ptr::null_mut();
        let status = sys::spdk_bdev_open_ext(
            c"top".as_ptr(),
            false,
            Some(ignore_event),
            ptr::null_mut(),
            &mut descriptor,
        );
        assert_eq!(status, 0);
        let job = Job {
            descriptor,
            channel: sys::spdk_bdev_get_io_channel(descriptor),
            rng: fastrand::Rng::with_seed(1).into(),
            reads: Cell::new(0),
            in_flight: Cell::new(DEPTH),
            is_over: Cell::new(false),
        };
        let tasks = buffers
            .each_mut()
            .map(|buffer| Task(&job, buffer.as_mut_ptr().cast()));
        let started = Instant::now();
        tasks.iter().for_each(|task| submit(task));
        rmi::sleep(time);
        job.is_over.set(true);
        while job.in_flight.get() > 0 {
            rmi::yield_now();
        }
        let nanos = started.elapsed().as_nanos() as f64 / job.reads.get() as f64;
        sys::spdk_put_io_channel(job.channel);
        sys::spdk_bdev_close(descriptor);
        nanos
    }
}

pub fn nanos_each(is_rust: bool, time: Duration) -> f64 {
    let spdk = Spdk::builder().pci(false).start().unwrap();
    let malloc = json!({ "name": "base", "num_blocks": BLOCKS, "block_size": 4096 });
    spdk::rpc::call::<String>("bdev_malloc_create", &malloc).unwrap();
    if is_rust {
        let base = Bdev::open("base").unwrap();
        let info = base.info().with_id(base.info().id.derive("top"));
        Registration::new("top")
            .base(&base)
            .register(PassThrough(base, info))
            .unwrap();
    } else {
        let params = json!({ "name": "top", "base_bdev_name": "base" });
        spdk::rpc::call::<String>("bdev_passthru_create", &params).unwrap();
    }
    spdk.block_on(|| drive(time))
}
