//! Guarded, lazily committed stacks.
//!
//! ```text
//! low addresses  | guard | stack 0 | guard | stack 1 | ...   one mapping, a slab
//! ```
#![allow(unsafe_code)]

use std::io;
use std::sync::Arc;

use corosensei::stack::StackPointer;

use crate::Error;
use crate::sys::memory::{self, Mapping};

/// Rust probes every page of a large frame. C may not, so the guard is wider than a page.
const GUARD_BYTES: usize = 16 << 10;

/// Stack tops are staggered by this many steps of 64 bytes at most. Without that, the hottest lines of
/// all stacks compete for the same few cache sets. With more, a shallow thread needs two pages.
const STAGGER_LINES: usize = 16;

/// The usable addresses of a stack. The guard is directly below.
#[derive(Clone, Copy)]
pub(crate) struct Bounds {
    low: usize,
    high: usize,
}

impl From<std::ops::Range<usize>> for Bounds {
    fn from(addresses: std::ops::Range<usize>) -> Self {
        Self {
            low: addresses.start,
            high: addresses.end,
        }
    }
}

impl Bounds {
    #[inline]
    pub(crate) fn low(self) -> usize {
        self.low
    }

    pub(crate) fn is_guard(self, address: usize) -> bool {
        (self.low.saturating_sub(guard_bytes())..self.low).contains(&address)
    }

    #[inline]
    pub(crate) fn top(self) -> usize {
        self.high
    }

    #[inline]
    pub(crate) fn exceeds(self, bytes: usize) -> bool {
        self.high - self.low > bytes
    }

    pub(crate) fn size(self) -> usize {
        (self.high - self.low).next_multiple_of(memory::page_size())
    }
}

fn guard_bytes() -> usize {
    GUARD_BYTES.next_multiple_of(memory::page_size())
}

pub(crate) struct Stack {
    bounds: Bounds,
    /// A slab is unmapped when the last of its stacks is dropped.
    _slab: Arc<Mapping>,
}

// SAFETY: the range is mapped while `_slab` lives, belongs to this value alone, is aligned to
// cache lines, and has a guard below it.
unsafe impl corosensei::stack::Stack for Stack {
    #[inline(always)]
    fn base(&self) -> StackPointer {
        // SAFETY: mappings are never at address 0.
        unsafe { StackPointer::new_unchecked(self.bounds.high) }
    }

    fn limit(&self) -> StackPointer {
        StackPointer::new(self.bounds.low - guard_bytes()).expect("mappings are never at address 0")
    }
}

impl Stack {
    /// A stack in a mapping of its own.
    pub(crate) fn alone(size: usize) -> Result<Self, Error> {
        Slabs::new(size, 1).carve()
    }

    #[inline]
    pub(crate) fn bounds(&self) -> Bounds {
        self.bounds
    }
}

/// Makes stacks of one size.
pub(crate) struct Slabs {
    stride: usize,
    stacks_per_slab: usize,
    /// The slab being carved, and the number of stacks that it has given.
    open: Option<(Arc<Mapping>, usize)>,
}

impl Slabs {
    pub(crate) fn new(stack_size: usize, stacks_per_slab: usize) -> Self {
        Self {
            stride: guard_bytes() + stack_size.next_multiple_of(memory::page_size()),
            stacks_per_slab,
            open: None,
        }
    }

    pub(crate) fn carve(&mut self) -> Result<Stack, Error> {
        let (slab, given) = match self.open.take() {
            Some(open) if open.1 < self.stacks_per_slab => self.open.insert(open),
            _ => {
                let slab = Mapping::new(self.stride * self.stacks_per_slab);
                let slab = slab.map_err(|error| explain("map memory for stacks", error))?;
                self.open.insert((Arc::new(slab), 0))
            }
        };
        let start = slab.addresses().start + *given * self.stride;
        let low = start + guard_bytes();
        // SAFETY: this part of the slab has not been given out.
        unsafe { slab.guard(start..low) }.map_err(|error| explain("guard a stack", error))?;
        let high = start + self.stride - *given % STAGGER_LINES * 64;
        *given += 1;
        Ok(Stack {
            bounds: Bounds { low, high },
            _slab: Arc::clone(slab),
        })
    }
}

/// The kernel says only `ENOMEM` at the mapping limit.
fn explain(action: &str, error: io::Error) -> Error {
    match memory::mappings_and_limit() {
        Some((used, limit)) if used + 4 >= limit => Error::MappingLimit {
            needed: limit * 2,
            limit,
        },
        _ => Error::os(action, error),
    }
}

/// Checks that the kernel will allow a guard for each of `stacks` stacks.
pub(crate) fn check_mapping_limit(stacks: usize) -> Result<(), Error> {
    /// Left for the rest of the program.
    const HEADROOM: usize = 1024;
    if !memory::has_guard_regions()
        && let Some((used, limit)) = memory::mappings_and_limit()
    {
        let needed = used + 2 * stacks + HEADROOM;
        if needed > limit {
            return Err(Error::MappingLimit { needed, limit });
        }
    }
    Ok(())
}
