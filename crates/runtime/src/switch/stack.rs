//! Guarded, lazily committed stacks.
//!
//! ```text
//! low addresses  | guard | stack 0 | guard | stack 1 | ...   one mapping, a slab
//! ```
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::sync::Arc;

use corosensei::stack::StackPointer;

use crate::error::Error;
use crate::sys::memory;
use crate::sys::memory::Mapping;

/// Rust probes every page of a large frame. C may not, so the guard is wider than a page.
const GUARD_BYTES: usize = 16 << 10;

/// Stack tops are staggered by this many steps of 64 bytes at most. Without that, the hottest lines of
/// all stacks compete for the same few cache sets. With more, a shallow thread needs two pages.
const STAGGER_LINES: usize = 16;

fn guard_bytes() -> usize {
    GUARD_BYTES.next_multiple_of(memory::page_size())
}

/// The size of `stack`, if `address` is in the guard below it.
pub(crate) fn size_if_guarded_at(stack: Range<usize>, address: usize) -> Option<usize> {
    let guard = stack.start.saturating_sub(guard_bytes())..stack.start;
    guard
        .contains(&address)
        .then(|| stack.len().next_multiple_of(memory::page_size()))
}

/// It is unmapped when the last of its stacks is dropped.
struct Slab {
    mapping: Mapping,
    stack_size: usize,
}

/// Two words, so that it shares a cache line with the rest of what a switch touches.
pub(crate) struct Stack {
    top: usize,
    slab: Arc<Slab>,
}

// SAFETY: the range is mapped while `slab` lives (invariant 5), belongs to this value alone, is aligned to
// cache lines, and has a guard below it.
unsafe impl corosensei::stack::Stack for Stack {
    #[inline(always)]
    fn base(&self) -> StackPointer {
        // SAFETY: mappings are never at address 0.
        unsafe { StackPointer::new_unchecked(self.top) }
    }

    fn limit(&self) -> StackPointer {
        StackPointer::new(self.addresses().start - guard_bytes())
            .expect("mappings are never at address 0")
    }
}

impl Stack {
    /// A stack in a mapping of its own.
    pub(crate) fn alone(size: usize) -> Result<Self, Error> {
        Slabs::new(size, 1).carve()
    }

    /// The size that it was made for, in whole pages.
    #[inline]
    pub(crate) fn size(&self) -> usize {
        self.slab.stack_size
    }

    /// The usable ones. The guard is directly below.
    #[inline]
    pub(crate) fn addresses(&self) -> Range<usize> {
        self.top.next_multiple_of(STAGGER_LINES * 64) - self.size()..self.top
    }
}

/// Makes stacks of one size.
pub(crate) struct Slabs {
    stride: usize,
    stacks_per_slab: usize,
    /// The slab being carved, and the number of stacks that it has given.
    open: Option<(Arc<Slab>, usize)>,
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
                let mapping = Mapping::new(self.stride * self.stacks_per_slab);
                let slab = Slab {
                    mapping: mapping.map_err(|error| explain("map memory for stacks", error))?,
                    stack_size: self.stride - guard_bytes(),
                };
                self.open.insert((Arc::new(slab), 0))
            }
        };
        let start = slab.mapping.addresses().start + *given * self.stride;
        let low = start + guard_bytes();
        // SAFETY: this part of the slab has not been given out.
        unsafe { slab.mapping.guard(start..low) }
            .map_err(|error| explain("guard a stack", error))?;
        let top = start + self.stride - *given % STAGGER_LINES * 64;
        *given += 1;
        Ok(Stack {
            top,
            slab: Arc::clone(slab),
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
