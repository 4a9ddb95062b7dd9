//! SPDK's threads, messages and pollers on our reactors.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use rmi::spdk::{self, Done, Error, Spdk, sys};

use crate::rig::*;
use crate::support::*;

/// Runs `f` on an SPDK thread, by a message.
fn on<T: Send + 'static>(thread: usize, f: impl FnOnce() -> T + Send + 'static) -> T {
    unsafe extern "C" fn deliver(message: *mut c_void) {
        // SAFETY: it is the box from below.
        unsafe { Box::from_raw(message.cast::<Box<dyn FnOnce()>>())() };
    }
    let send = |done: Done<T>| {
        let message: Box<Box<dyn FnOnce()>> = Box::new(Box::new(move || done.finish(f())));
        let thread = ptr::with_exposed_provenance(thread);
        // SAFETY: the thread has not exited.
        unsafe { sys::spdk_thread_send_msg(thread, Some(deliver), Box::into_raw(message).cast()) };
    };
    spdk::call(send).unwrap()
}

fn mask(lcore: u32) -> sys::spdk_cpuset {
    let mut mask = sys::spdk_cpuset::default();
    // SAFETY: it only changes the mask.
    unsafe { sys::spdk_cpuset_set_cpu(&mut mask, lcore, true) };
    mask
}

#[test]
fn an_spdk_thread_is_placed_by_its_mask_polled_moved_and_reaped() {
    static TICKS: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn tick(_: *mut c_void) -> c_int {
        TICKS.fetch_add(1, SeqCst);
        0
    }
    // SAFETY: each call is made on the thread that it is about.
    run_spdk(|| unsafe {
        let lcore = |reactor| {
            rmi::spawn_on(reactor, || sys::spdk_env_get_current_core())
                .join()
                .unwrap()
        };
        let (lcores, threads) = ([lcore(0), lcore(1)], sys::spdk_thread_get_count());
        assert_eq!(lcores[0] as usize, rmi::Handle::current().cores()[0]);
        assert!(lcores[1] != lcores[0] && lcores[1] != u32::MAX);
        for reactor in [1, 1, 0] {
            let thread = sys::spdk_thread_create(c"guest".as_ptr(), &mask(lcores[reactor]))
                .expose_provenance();
            assert_eq!(on(thread, rmi::current_reactor), Some(reactor));
            let poller = on(thread, || {
                sys::spdk_poller_register(Some(tick), ptr::null_mut(), 1000).expose_provenance()
            });
            on(thread, move || {
                sys::spdk_thread_set_cpumask(&mut mask(lcores[1 - reactor]))
            });
            yield_until(|| on(thread, rmi::current_reactor) == Some(1 - reactor));
            let ticks = TICKS.load(SeqCst);
            yield_until(|| TICKS.load(SeqCst) > ticks + 3);
            on(thread, move || {
                sys::spdk_poller_unregister(&mut ptr::with_exposed_provenance_mut(poller));
                sys::spdk_thread_exit(sys::spdk_get_thread());
            });
            yield_until(|| sys::spdk_thread_get_count() == threads);
        }
    });
}

#[test]
fn a_call_runs_on_the_app_thread_from_anywhere_and_cannot_park() {
    run_spdk(|| {
        let ask = || {
            spdk::call(|done| {
                // SAFETY: it only compares.
                done.finish(unsafe { sys::spdk_thread_is_app_thread(ptr::null_mut()) })
            })
        };
        for asker in [
            rmi::spawn_on(0, ask),
            rmi::spawn_on(1, ask),
            rmi::spawn_blocking(ask),
        ] {
            assert!(asker.join().unwrap().unwrap());
        }
        for reactor in 0..2 {
            let parks = || panic_of(|| spdk::call::<()>(|_| rmi::sleep(SHORT)));
            assert_mentions(
                rmi::spawn_on(reactor, parks).join().unwrap(),
                &["scheduler context"],
            );
        }
        assert_mentions(panic_of(|| spdk::call::<()>(drop)), &["dropped its Done"]);
    });
}

#[test]
fn a_thread_that_c_code_starts_is_not_pinned() {
    extern "C" fn report(cpus: *mut c_void) -> *mut c_void {
        // SAFETY: the test passes a vector, and joins.
        unsafe { *cpus.cast() = affinity() };
        ptr::null_mut()
    }
    let allowed = affinity();
    // SAFETY: the thread is joined before the vector is used.
    run_spdk(|| unsafe {
        let (mut thread, mut cpus) = (0, Vec::<usize>::new());
        assert_eq!(
            libc::pthread_create(&mut thread, ptr::null(), report, (&raw mut cpus).cast()),
            0
        );
        libc::pthread_join(thread, ptr::null_mut());
        assert_eq!((cpus, affinity().len()), (allowed, 1));
    });
}

#[test]
fn spdk_starts_once_and_calls_outside_its_life_are_errors() {
    rmi_testkit::alone(|| {
        let is_refused = || {
            assert_eq!(
                spdk::Bdev::open("disk").unwrap_err().kind(),
                rmi::block::ErrorKind::Offline
            );
            assert!(
                spdk::Registration::new("disk")
                    .register(faulty("disk"))
                    .is_err()
            );
            assert!(
                spdk::accel::crc32c(b"x".into(), 0).is_err() && spdk::nvme::probe(None).is_err()
            );
            assert!(matches!(
                spdk::rpc::call::<bool>("rpc_get_methods", &()),
                Err(Error::NotRunning)
            ));
            assert!(matches!(
                spdk::call(|done| done.finish(())),
                Err(Error::NotRunning)
            ));
        };
        is_refused();
        let bad_core = Spdk::builder().runtime(rmi::Runtime::builder().cores([8000]));
        assert_mentions(bad_core.start().unwrap_err(), &["allowed CPUs"]);
        // More reactors than CPUs, and the app thread's not on the lowest lcore.
        let cores = affinity().into_iter().rev().cycle().take(3);
        let spdk = spdk_builder()
            .runtime(rmi::Runtime::builder().cores(cores))
            .start()
            .unwrap();
        assert!(matches!(spdk_builder().start(), Err(Error::AlreadyStarted)));
        spdk.shutdown(LONG).unwrap();
        assert!(matches!(spdk_builder().start(), Err(Error::AlreadyStarted)));
        is_refused();
    });
}

#[test]
fn too_little_memory_is_an_error_that_says_so() {
    rmi_testkit::alone(|| {
        assert_mentions(
            spdk_builder().memory(64 << 20).start().unwrap_err(),
            &["more memory"],
        )
    });
}
