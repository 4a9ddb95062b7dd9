//! State that a reactor makes when one of its threads first needs it, and then polls.

use std::cell::RefCell;
use std::io;
use std::rc::{Rc, Weak};
use std::thread::LocalKey;

use rmi_runtime::poller::{self, Activity, Poller, Rest};

pub(crate) trait Driver: Sized + 'static {
    const NAME: &str;

    /// Where a reactor finds its driver. The poller owns it, so it goes when the runtime stops.
    const HOME: &LocalKey<RefCell<Weak<Self>>>;

    fn new() -> io::Result<Self>;

    fn poll(&self) -> Activity;

    fn rest(&self) -> Rest<'_>;

    /// The driver of the caller's reactor. A thread holds it for as long as it waits on it.
    #[inline]
    fn get() -> io::Result<Rc<Self>> {
        if let Some(driver) = Self::HOME.with_borrow(Weak::upgrade) {
            return Ok(driver);
        }
        let driver = Rc::new(Self::new()?);
        Self::HOME.set(Rc::downgrade(&driver));
        start_polling(Rc::clone(&driver));
        Ok(driver)
    }
}

fn start_polling<D: Driver>(driver: Rc<D>) {
    poller::every_turn(D::NAME, Polled(driver)).detach();
}

struct Polled<D: Driver>(Rc<D>);

impl<D: Driver> Poller for Polled<D> {
    #[inline]
    fn poll(&mut self) -> Activity {
        self.0.poll()
    }

    fn rest(&mut self) -> Rest<'_> {
        self.0.rest()
    }
}

impl<D: Driver> Drop for Polled<D> {
    /// A shutdown drops the pollers while clean-up tasks may already be waiting for I/O.
    fn drop(&mut self) {
        if Rc::strong_count(&self.0) > 1 {
            start_polling(Rc::clone(&self.0));
        }
    }
}
