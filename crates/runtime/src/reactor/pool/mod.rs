//! The thread pool. *Permits* decide how many threads there may be, and idle stacks are kept for them.

pub(super) mod class;
pub(super) mod idle_stacks;
pub(super) mod permits;

use std::sync::Arc;

use super::shared::Shared;
use crate::error::Error;
use class::Class;
use permits::Permits;

/// The permits that a task or its thread holds.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct HeldPermits {
    cap: bool,
    stack: Option<StackFrom>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum StackFrom {
    Reserve,
    Pool,
    /// Beyond the pool's limit, with no permit.
    Overdraft,
}

/// The limit that keeps a task from starting.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Limit {
    Cap,
    Pool,
}

impl HeldPermits {
    #[inline]
    pub(crate) fn is_nothing(self) -> bool {
        self == Self::default()
    }

    /// Whether the task may start.
    #[inline]
    pub(crate) fn is_complete(self) -> bool {
        self.stack.is_some()
    }

    #[inline]
    pub(crate) fn is_on_reserve(self) -> bool {
        self.stack == Some(StackFrom::Reserve)
    }

    /// Gets the missing permits through `take`. Those that it got stay held after an error.
    #[inline]
    pub(crate) fn acquire(
        &mut self,
        shared: &Shared,
        class: Option<&Class>,
        mut take: impl FnMut(&Arc<Permits>) -> bool,
    ) -> Result<(), Limit> {
        if let Some(cap) = class.and_then(Class::cap_permits) {
            self.cap = self.cap || take(cap);
            if !self.cap {
                return Err(Limit::Cap);
            }
        }
        if self.stack.is_none() {
            self.stack = Some(match class.and_then(Class::reserve_permits) {
                Some(reserve) if take(reserve) => StackFrom::Reserve,
                _ if take(&shared.pool) => StackFrom::Pool,
                _ => return Err(Limit::Pool),
            });
        }
        Ok(())
    }

    pub(crate) fn overdraw(&mut self) {
        self.stack.get_or_insert(StackFrom::Overdraft);
    }

    #[inline]
    pub(crate) fn is_overdrawn(self) -> bool {
        self.stack == Some(StackFrom::Overdraft)
    }

    /// Whether it is just what a plain task needs.
    #[inline]
    pub(crate) fn is_plain(self) -> bool {
        !self.cap && self.stack == Some(StackFrom::Pool)
    }

    #[inline]
    fn sources<'a>(
        self,
        shared: &'a Shared,
        class: Option<&'a Class>,
    ) -> [Option<&'a Arc<Permits>>; 2] {
        let stack = self.stack.and_then(|from| match from {
            StackFrom::Reserve => class.and_then(Class::reserve_permits),
            StackFrom::Pool => Some(&shared.pool),
            StackFrom::Overdraft => None,
        });
        let cap = class.and_then(Class::cap_permits).filter(|_| self.cap);
        [stack, cap]
    }

    /// Whether a reactor is waiting for one of these permits.
    #[inline]
    pub(crate) fn is_wanted(self, shared: &Shared, class: Option<&Class>) -> bool {
        let wanted = |source: Option<&Arc<Permits>>| source.is_some_and(|p| p.is_wanted());
        let [stack, cap] = self.sources(shared, class);
        wanted(stack) || wanted(cap)
    }

    #[inline]
    pub(crate) fn release(self, shared: &Shared, class: Option<&Class>, reactor: usize) {
        for permits in self.sources(shared, class).into_iter().flatten() {
            shared.release(permits, reactor);
        }
    }
}

impl Limit {
    pub(crate) fn error(self, shared: &Shared, class: Option<&Class>) -> Error {
        match (self, class) {
            (Self::Cap, Some(class)) => Error::ClassFull {
                class: class.name().to_owned(),
                cap: class.cap().unwrap_or(0),
            },
            _ => Error::PoolFull {
                max_threads: shared.settings.max_threads,
            },
        }
    }
}
