//! What a biased lock knows of the reactor that it is biased to.

use std::ptr;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_queue::SegQueue;

use super::context;
use crate::sys::barrier;
use crate::sys::model::AtomicUsize;

/// A reactor's identity as an owner of locks. Recycled with its biases, and never freed.
#[repr(align(128))]
pub(crate) struct BiasOwner {
    /// The address of the lock that this reactor is inside through its bias, or 0.
    pub(crate) holding: AtomicUsize,
    /// Tells whose streak a streak is. Never 0, and a repeat only costs a revocation.
    pub(crate) tag: u16,
}

static NEXT_TAG: AtomicU16 = AtomicU16::new(1);
static UNUSED: SegQueue<&'static BiasOwner> = SegQueue::new();

impl BiasOwner {
    /// Returns `None` where biases could not be revoked.
    pub(crate) fn claim() -> Option<&'static Self> {
        barrier::is_available().then(|| {
            UNUSED.pop().unwrap_or_else(|| {
                Box::leak(Box::new(Self {
                    holding: AtomicUsize::new(0),
                    tag: NEXT_TAG.fetch_add(2, Relaxed),
                }))
            })
        })
    }

    pub(crate) fn release(&'static self) {
        if !cfg!(loom) {
            UNUSED.push(self);
        }
    }

    #[inline(always)]
    pub(crate) fn of_caller() -> Option<&'static Self> {
        context::with(|context| context.bias_owner.get())
    }

    #[inline(always)]
    pub(crate) fn id(owner: Option<&Self>) -> *mut Self {
        owner.map_or(ptr::null(), ptr::from_ref).cast_mut()
    }
}
