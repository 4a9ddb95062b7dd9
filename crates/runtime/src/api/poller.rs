//! Non-blocking functions that a reactor calls in every turn, or on a period.
//!
//! A poller runs in scheduler context, on the reactor's own stack. It must not park, and panics
//! if it tries. It may spawn tasks, use any `try_` form, unlock, notify and write i-structures.
//!
//! [`every_turn`] and [`every`] add one to the caller's reactor, where it stays. Those of a
//! [`PollGroup`] move between reactors.
//!
//! ```
//! # use rmi_runtime as rmi;
//! use rmi::poller::{self, Activity};
//! use std::{cell::Cell, rc::Rc};
//!
//! rmi::Runtime::new()?.block_on(|| {
//!     let turns = Rc::new(Cell::new(0));
//!     let seen = Rc::clone(&turns);
//!     let _poller = poller::every_turn("count", move || {
//!         seen.set(seen.get() + 1);
//!         Activity::Idle
//!     });
//!     rmi::yield_now();
//!     assert!(turns.get() > 0);
//! });
//! # Ok::<(), rmi::Error>(())
//! ```

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

pub use super::poll_group::{PollGroup, PollGroupBuilder};
pub use crate::reactor::{Activity, Poller, Rest};

use crate::reactor::{Registration, Schedule, with_reactor};

/// Has the caller's reactor call `poller` in every turn. Reports use `name`. Never parks.
///
/// # Panics
/// If the caller is not on a reactor.
#[track_caller]
pub fn every_turn(name: impl Into<String>, poller: impl Poller) -> PollerHandle {
    register(name.into(), Box::new(poller), Schedule::EveryTurn)
}

/// Has the caller's reactor call `poller` once every `period`, first after one period. The
/// reactor may sleep in between. Never parks.
///
/// # Panics
/// If the caller is not on a reactor.
#[track_caller]
pub fn every(period: Duration, name: impl Into<String>, poller: impl Poller) -> PollerHandle {
    register(name.into(), Box::new(poller), Schedule::every(period))
}

#[track_caller]
fn register(name: String, poller: Box<dyn Poller>, schedule: Schedule) -> PollerHandle {
    let is_active = Rc::new(Cell::new(true));
    let registration = Registration {
        name: name.into(),
        poller,
        schedule,
        is_active: Rc::clone(&is_active),
    };
    with_reactor(|reactor| reactor.map(|reactor| reactor.add_poller(registration)))
        .expect("a poller belongs to a reactor; register it from a thread, as in spawn_on");
    PollerHandle(Some(is_active))
}

/// A registered poller. After this is dropped, the poller is not called again. No method parks.
#[derive(Debug)]
#[must_use = "dropping the handle removes the poller; call `detach` to keep it"]
pub struct PollerHandle(Option<Rc<Cell<bool>>>);

impl PollerHandle {
    /// Whether the poller is still being called.
    pub fn is_active(&self) -> bool {
        self.0.as_ref().is_some_and(|is_active| is_active.get())
    }

    /// Leaves the poller running until it is done, or until a shutdown has seen the last thread
    /// finish.
    pub fn detach(mut self) {
        self.0 = None;
    }
}

impl Drop for PollerHandle {
    fn drop(&mut self) {
        if let Some(is_active) = &self.0 {
            is_active.set(false);
        }
    }
}
