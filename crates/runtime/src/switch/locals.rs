//! The values behind one thread's `thread_local!` keys.

use std::any::Any;
use std::cell::Cell;
use std::rc::Rc;

use crate::sys::contain;

/// A value, and the address of its key.
type Slot = (usize, Rc<dyn Any>);

/// The values of one thread.
#[derive(Default)]
#[allow(
    clippy::box_collection,
    reason = "most threads have none, so this stays one word"
)]
pub(crate) struct Locals(Cell<Option<Box<Vec<Slot>>>>);

impl Locals {
    fn with_slots<R>(&self, f: impl FnOnce(&mut Vec<Slot>) -> R) -> R {
        let mut slots = self.0.take().unwrap_or_default();
        let result = f(&mut slots);
        self.0.set(Some(slots));
        result
    }

    fn find(&self, key: usize) -> Option<Rc<dyn Any>> {
        self.with_slots(|slots| Some(Rc::clone(&slots.iter().find(|slot| slot.0 == key)?.1)))
    }

    pub(crate) fn get_or_init(
        &self,
        key: usize,
        init: impl FnOnce() -> Rc<dyn Any>,
    ) -> Rc<dyn Any> {
        self.find(key).unwrap_or_else(|| {
            let value = init();
            self.with_slots(|slots| slots.push((key, Rc::clone(&value))));
            value
        })
    }

    /// Drops the values, newest first.
    #[inline]
    pub(crate) fn destroy(&self) {
        if let Some(slots) = self.0.take() {
            self.0.set(Some(slots));
            self.destroy_each();
        }
    }

    #[cold]
    fn destroy_each(&self) {
        /// A destructor may use a key, and so make a value again. Past this many, they are leaked.
        const MOST_REMADE: usize = 64;
        for _ in 0..self.with_slots(|slots| slots.len()) + MOST_REMADE {
            let Some(slot) = self.with_slots(Vec::pop) else {
                break;
            };
            contain(|| drop(slot));
        }
        self.with_slots(|slots| slots.drain(..).for_each(std::mem::forget));
        self.0.set(None);
    }
}
