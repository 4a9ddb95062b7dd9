//! Has `tracing`'s spans follow a thread. A subscriber keeps the entered ones by OS thread, so a
//! thread's are left when it parks, and entered again when it resumes.
//!
//! Asking a subscriber for its current span costs more than a switch. So nothing is asked until the
//! program has come to a span that may be enabled.

use std::cell::Cell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, Mutex, PoisonError, Weak};

use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Record};
use tracing::subscriber::Interest;
use tracing::{Dispatch, Event, Id, Metadata, Subscriber, dispatcher};

use super::mailbox::Mailbox;
use crate::sys::contain;

/// Ends the search with a subscriber whose current span never changes.
const MOST_SPANS: usize = 256;

/// Innermost first.
type Left = (Dispatch, Vec<Id>);

#[derive(Default)]
pub(super) struct Spans(Cell<Option<Box<Left>>>);

static MAY_EXIST: AtomicBool = AtomicBool::new(false);

/// Of every reactor. A new stamp takes a reactor off its short way between threads.
static MAILBOXES: Mutex<Vec<Weak<Mailbox>>> = Mutex::new(Vec::new());

/// `tracing` tells every subscriber of each call site before its first use, even a subscriber that
/// is installed nowhere and wants nothing.
struct Lookout;

impl Subscriber for Lookout {
    fn register_callsite(&self, site: &'static Metadata<'static>) -> Interest {
        if site.is_span() {
            let mailboxes = MAILBOXES.lock().unwrap_or_else(PoisonError::into_inner);
            MAY_EXIST.store(true, Relaxed);
            let mailboxes = mailboxes.iter().filter_map(Weak::upgrade);
            mailboxes.for_each(|mailbox| mailbox.change_stamp());
        }
        Interest::never()
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(LevelFilter::OFF)
    }

    fn enabled(&self, _: &Metadata<'_>) -> bool {
        false
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        unreachable!("it is never a default subscriber")
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn event(&self, _: &Event<'_>) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

/// Comes before a reactor runs any thread.
pub(super) fn look_out(mailbox: &Arc<Mailbox>) {
    static LOOKOUT: LazyLock<Dispatch> = LazyLock::new(|| Dispatch::new(Lookout));
    LazyLock::force(&LOOKOUT);
    let mut mailboxes = MAILBOXES.lock().unwrap_or_else(PoisonError::into_inner);
    // A simulation's crashed reactors stay for good, so the list is not swept each time.
    if mailboxes.len() == mailboxes.capacity() {
        mailboxes.retain(|it| it.strong_count() > 0);
        let alive = mailboxes.len();
        mailboxes.reserve(alive);
    }
    mailboxes.push(Arc::downgrade(mailbox));
}

#[inline(always)]
pub(super) fn may_exist() -> bool {
    MAY_EXIST.load(Relaxed)
}

impl Spans {
    #[cold]
    #[inline(never)]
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
        if LevelFilter::current() != LevelFilter::OFF {
            self.0
                .set(contain(|| dispatcher::get_default(leave)).flatten());
        }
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
