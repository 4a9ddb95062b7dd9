//! Classes of threads: a priority, a cap and a reserve of stacks.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::permits::Permits;
use crate::error::Error;
use crate::reactor::handle::Handle;
use crate::switch::Priority;

/// A kind of work with its own priority, cap and reserved stacks. Clones are the same class.
///
/// Give each server, and each layer that calls another, a class. Then requests cannot take the
/// stacks that their answers need. No method parks.
///
/// ```
/// # use rmi_runtime as rmi;
/// use rmi::{Builder, Class, Priority};
///
/// let runtime = rmi::Runtime::new()?;
/// let requests = Class::builder("requests").cap(256).build(runtime.handle())?;
/// let heartbeats = Class::builder("heartbeats")
///     .priority(Priority::High)
///     .reserve(1)
///     .build(runtime.handle())?;
///
/// let beat = Builder::new().class(&heartbeats).spawn(|| "alive")?;
/// assert_eq!(beat.join().unwrap(), "alive");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Class(Arc<State>);

struct State {
    id: u64,
    settings: ClassBuilder,
    runtime: Handle,
    cap: Option<Arc<Permits>>,
    reserve: Option<Arc<Permits>>,
}

impl Class {
    /// Starts a class of normal priority, with no cap and no reserve. Reports use its name.
    pub fn builder(name: impl Into<String>) -> ClassBuilder {
        ClassBuilder {
            name: name.into(),
            priority: Priority::Normal,
            cap: None,
            reserve: 0,
        }
    }

    /// The class's name.
    pub fn name(&self) -> &str {
        &self.0.settings.name
    }

    /// The class's priority.
    #[inline]
    pub fn priority(&self) -> Priority {
        self.0.settings.priority
    }

    /// The most threads that the class may have at once.
    pub fn cap(&self) -> Option<usize> {
        self.0.settings.cap
    }

    /// The number of stacks that only this class may use.
    pub fn reserve(&self) -> usize {
        self.0.settings.reserve
    }

    /// Never 0, and never reused.
    #[inline]
    pub(crate) fn id(&self) -> u64 {
        self.0.id
    }

    /// The runtime that the class belongs to.
    #[inline]
    pub fn runtime(&self) -> &Handle {
        &self.0.runtime
    }

    #[inline]
    pub(super) fn cap_permits(&self) -> Option<&Arc<Permits>> {
        self.0.cap.as_ref()
    }

    #[inline]
    pub(super) fn reserve_permits(&self) -> Option<&Arc<Permits>> {
        self.0.reserve.as_ref()
    }
}

impl fmt::Debug for Class {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Class")
            .field("name", &self.name())
            .field("priority", &self.priority())
            .field("cap", &self.cap())
            .field("reserve", &self.reserve())
            .finish()
    }
}

/// The settings of a [`Class`]. No method parks.
#[derive(Clone, Debug)]
#[must_use]
pub struct ClassBuilder {
    name: String,
    priority: Priority,
    cap: Option<usize>,
    reserve: usize,
}

impl ClassBuilder {
    /// Sets the priority.
    pub fn priority(mut self, priority: Priority) -> Self {
        self.priority = priority;
        self
    }

    /// Limits the class to `threads` at once, over all reactors. Further tasks wait, and
    /// [`Builder::try_spawn`](crate::Builder::try_spawn) refuses them.
    pub fn cap(mut self, threads: usize) -> Self {
        self.cap = Some(threads);
        self
    }

    /// Sets `stacks` of the pool aside for this class. Beyond them it shares the pool.
    pub fn reserve(mut self, stacks: usize) -> Self {
        self.reserve = stacks;
        self
    }

    /// Makes the class on `runtime`. Its reserve returns to the pool when its last clone and its
    /// last thread are gone. Never parks.
    ///
    /// # Errors
    /// If the cap is 0 or below the reserve, or if the pool cannot spare the reserve now.
    pub fn build(self, runtime: &Handle) -> Result<Class, Error> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        if let Some(cap) = self.cap.filter(|&cap| cap < self.reserve.max(1)) {
            let needed = format!("at least 1, and at least its reserve of {}", self.reserve);
            return Err(Error::invalid("a class's cap", cap, needed));
        }
        set_aside(runtime, self.reserve)?;
        let permits = |count| Arc::new(Permits::new(count, runtime.reactors()));
        Ok(Class(Arc::new(State {
            id: NEXT_ID.fetch_add(1, Relaxed),
            runtime: runtime.clone(),
            cap: self.cap.map(permits),
            reserve: (self.reserve > 0).then(|| permits(self.reserve)),
            settings: self,
        })))
    }
}

/// Takes `stacks` permits out of the pool. Reserves never add up to all of it.
fn set_aside(runtime: &Handle, stacks: usize) -> Result<(), Error> {
    let shared = runtime.shared();
    let max_threads = shared.settings.max_threads;
    let refuse = |spare: usize| {
        let needed = format!(
            "at most the {spare} stacks that the pool of {max_threads} can spare; lower it, or \
             raise max_threads"
        );
        Error::invalid("a class's reserve", stacks, needed)
    };
    let add = |reserved: usize| (stacks < max_threads - reserved).then(|| reserved + stacks);
    let reserved = shared.reserved.try_update(Relaxed, Relaxed, add);
    reserved.map_err(|reserved| refuse(max_threads - reserved - 1))?;
    let taken = (0..stacks).take_while(|_| shared.pool.try_take(0)).count();
    if taken < stacks {
        give_back(runtime, stacks, taken);
        return Err(refuse(taken));
    }
    Ok(())
}

fn give_back(runtime: &Handle, reserved: usize, permits: usize) {
    let shared = runtime.shared();
    (0..permits).for_each(|_| shared.release(&shared.pool, 0));
    shared.reserved.fetch_sub(reserved, Relaxed);
}

impl Drop for State {
    fn drop(&mut self) {
        give_back(&self.runtime, self.settings.reserve, self.settings.reserve);
    }
}
