//! Has `tracing`'s spans follow a thread. A subscriber keeps the entered ones by OS thread, so a
//! thread's are left when it parks, and entered again when it resumes.

use std::cell::Cell;

use tracing::level_filters::LevelFilter;
use tracing::{Dispatch, Id, dispatcher};

use crate::sys::contain;

/// Ends the search with a subscriber whose current span never changes.
const MOST_SPANS: usize = 256;

/// Innermost first.
type Left = (Dispatch, Vec<Id>);

#[derive(Default)]
pub(super) struct Spans(Cell<Option<Box<Left>>>);

#[inline(always)]
pub(super) fn has_subscriber() -> bool {
    LevelFilter::current() != LevelFilter::OFF
}

impl Spans {
    #[inline]
    pub(super) fn leave(&self) {
        let leave = |dispatch: &Dispatch| {
            let leave_one = || {
                let id = dispatch.clone_span(dispatch.current_span().id()?);
                dispatch.exit(&id);
                Some(id)
            };
            let ids = Vec::from_iter(std::iter::from_fn(leave_one).take(MOST_SPANS));
            (!ids.is_empty()).then(|| Box::new((dispatch.clone(), ids)))
        };
        self.0
            .set(contain(|| dispatcher::get_default(leave)).flatten());
    }

    /// For a thread that has ended. It has any only if the subscriber was switched off meanwhile.
    #[inline(always)]
    pub(super) fn forget(&self) {
        drop(self.0.take());
    }

    #[inline]
    pub(super) fn enter(&self) {
        if let Some(left) = self.0.take() {
            let (dispatch, ids) = *left;
            contain(|| {
                for id in ids.into_iter().rev() {
                    dispatch.enter(&id);
                    dispatch.try_close(id);
                }
            });
        }
    }
}
