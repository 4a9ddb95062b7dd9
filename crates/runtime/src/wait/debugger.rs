//! Tells `scripts/rmi-gdb.py` where things are, so that it needs no debug information for our types.

use std::mem::offset_of;
use std::sync::atomic::AtomicPtr;

use super::label::Label;
use crate::switch::{Fiber, NEWEST, Parker};

/// Words, in the order that the script lists them. Offsets are from the start of a parker.
#[repr(C)]
pub(super) struct Layout {
    version: usize,
    newest: &'static AtomicPtr<Parker>,
    parker: [usize; 2],
    fiber: [usize; 5],
    label: [usize; 4],
}

const fn shifted<const N: usize>(mut offsets: [usize; N], by: usize) -> [usize; N] {
    let mut index = 0;
    while index < N {
        offsets[index] += by;
        index += 1;
    }
    offsets
}

#[used]
pub(super) static RMI_PARKER_LAYOUT: Layout = Layout {
    version: 1,
    newest: &NEWEST,
    parker: Parker::OFFSETS,
    fiber: shifted(Fiber::OFFSETS, offset_of!(Parker, fiber)),
    label: shifted(Label::OFFSETS, offset_of!(Parker, label)),
};
