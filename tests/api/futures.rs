use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};

use rmi::sync::oneshot;

use crate::support::*;

#[test]
fn a_thread_blocks_on_a_future_that_an_os_thread_wakes() {
    run(1, || {
        let (wakers, to_wake) = mpsc::channel::<Waker>();
        let waking = std::thread::spawn(move || to_wake.iter().for_each(Waker::wake));
        let mut polls = 0;
        let polls = rmi::block_on_future(poll_fn(move |context| {
            polls += 1;
            match polls {
                1000 => return Poll::Ready(polls),
                _ if polls % 2 == 0 => context.waker().wake_by_ref(),
                _ => wakers.send(context.waker().clone()).unwrap(),
            }
            Poll::Pending
        }));
        assert_eq!(polls, 1000);
        waking.join().unwrap();
    });
}

#[test]
fn a_join_handle_wakes_the_latest_waker_of_a_foreign_executor() {
    struct Notify(mpsc::Sender<u32>, u32);
    impl Wake for Notify {
        fn wake(self: Arc<Self>) {
            self.0.send(self.1).unwrap();
        }
    }
    let _limit = time_limit();
    let runtime = builder(1).build().unwrap();
    let (writer, reader) = oneshot();
    let mut handle = runtime.spawn(|| reader.read().unwrap());
    let (sender, woken) = mpsc::channel();
    let mut poll = |id| {
        let waker = Waker::from(Arc::new(Notify(sender.clone(), id)));
        let polled = Pin::new(&mut handle).poll(&mut Context::from_waker(&waker));
        polled.map(Result::unwrap)
    };
    assert_eq!((poll(1), poll(2)), (Poll::Pending, Poll::Pending));
    writer.write(7).unwrap();
    assert_eq!(woken.recv(), Ok(2));
    assert_eq!(poll(3), Poll::Ready(7));
}

#[test]
fn awaiting_a_thread_that_panicked_gives_its_payload() {
    run(2, || {
        let failure = rmi::block_on_future(async { rmi::spawn(|| panic!("async")).await });
        assert_eq!(message(&*failure.unwrap_err()), "async");
    });
}
