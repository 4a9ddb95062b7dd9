//! Turns a callback-style device into a blocking call, with a poller and the lockless i-structure.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use rmi::poller::{self, Activity};
use rmi::sync::LocalIVar;

type Callback = Box<dyn FnOnce(u64)>;

/// Stands for a driver's queue pair: requests go in with a callback, and polling completes them.
#[derive(Default)]
struct Device(RefCell<VecDeque<(u64, Callback)>>);

impl Device {
    fn submit(&self, block: u64, done: Callback) {
        self.0.borrow_mut().push_back((block, done));
    }

    fn poll(&self) -> Activity {
        let Some((block, done)) = self.0.borrow_mut().pop_front() else {
            return Activity::Idle;
        };
        done(block * 512);
        Activity::Busy
    }

    /// The blocking form. The request is posted once this thread has stopped.
    fn read(&self, block: u64) -> u64 {
        let result = Rc::new(LocalIVar::new());
        let completion = Rc::clone(&result);
        let done = move |data| completion.write(data).expect("a request completes once");
        *result.read_with(|| self.submit(block, Box::new(done)))
    }
}

fn main() -> Result<(), rmi::Error> {
    rmi::Runtime::new()?.block_on(|| {
        let device = Rc::new(Device::default());
        let polled = Rc::clone(&device);
        let _poller = poller::every_turn("device", move || polled.poll());
        rmi::scope(|s| {
            for block in 0..4 {
                let device = &device;
                s.spawn_local(move || println!("block {block} is at {}", device.read(block)));
            }
        });
    });
    Ok(())
}
