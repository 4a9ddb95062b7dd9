use std::cell::Cell;
use std::rc::Rc;

use rmi::sync::queue::{RecvError, RecvTimeoutError, TryRecvError};
use rmi::sync::{IVar, LocalIVar, oneshot};

use crate::pollers::in_poller;
use crate::support::*;

#[test]
fn one_write_wins_and_every_reader_sees_it() {
    run(2, || {
        let cell = IVar::new();
        assert_eq!((cell.try_read(), cell.read_timeout(SHORT)), (None, None));
        std::thread::scope(|os| {
            let on_os_thread = os.spawn(|| *cell.read());
            rmi::scope(|s| {
                let cell = &cell;
                let readers = [0, 1].map(|on| s.spawn_on(on, || *cell.read()));
                let writers = [0, 1].map(|on| s.spawn_on(on, move || cell.write(on)));
                let lost = writers.map(|writer| writer.join().unwrap().err());
                let won = *cell.read();
                assert_eq!((lost[won], lost[1 - won]), (None, Some(1 - won)));
                assert_eq!(readers.map(|reader| reader.join().unwrap()), [won; 2]);
            });
            assert_eq!(on_os_thread.join().unwrap(), *cell.read());
        });
    });
}

#[test]
fn each_half_of_a_oneshot_learns_that_the_other_is_gone() {
    run(1, || {
        let (writer, reader) = oneshot::<u32>();
        assert_eq!(reader.try_read(), Err(TryRecvError::Empty));
        assert_eq!(reader.read_timeout(SHORT), Err(RecvTimeoutError::Timeout));
        rmi::spawn(move || drop(writer));
        assert_eq!(reader.read(), Err(RecvError));

        let (writer, reader) = oneshot();
        drop(reader);
        assert!(writer.is_disconnected());
        assert_eq!(writer.write(7), Err(7));
    });
}

#[test]
fn a_pending_function_runs_off_the_thread_and_cannot_park() {
    run_with(builder(1).stack_size(64 << 10), || {
        let cell = LocalIVar::new();
        let failure = cell.read_with(|| {
            // This would overflow the thread's own stack.
            std::hint::black_box(&mut [0u8; 200 << 10]);
            cell.write(panic_of(rmi::yield_now)).unwrap();
        });
        assert_mentions(failure, &["scheduler context"]);
        cell.read_with(|| unreachable!("the cell is written"));
    });
}

#[test]
fn a_pending_function_that_completes_at_once_costs_no_turn() {
    run(1, || {
        let has_run = Rc::new(Cell::new(false));
        let flag = has_run.clone();
        rmi::spawn_local(move || flag.set(true));
        let cell = LocalIVar::new();
        assert_eq!(*cell.read_with(|| cell.write(3).unwrap()), 3);
        assert!(!has_run.get());
    });
}

#[test]
fn a_poller_completes_a_local_ivar_for_all_of_its_readers() {
    run(1, || {
        let cell = Rc::new(LocalIVar::new());
        let readers = [(); 3].map(|()| {
            let cell = cell.clone();
            rmi::spawn_local(move || *cell.read())
        });
        settle();
        let completion = cell.clone();
        assert_eq!(in_poller(move || completion.write(5)), Ok(()));
        assert_eq!(readers.map(|reader| reader.join().unwrap()), [5; 3]);
        assert_eq!(cell.write(6), Err(6));
    });
}

#[test]
fn a_pending_functions_panic_reaches_its_reader() {
    run(1, || {
        let cell = LocalIVar::<()>::new();
        assert_eq!(panic_of(|| cell.read_with(|| panic!("post"))), "post");
        rmi::sleep(SHORT);
    });
    assert_mentions(panic_of(|| *LocalIVar::<()>::new().read()), &["use IVar"]);
}
