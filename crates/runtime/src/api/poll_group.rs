//! Pollers that move between reactors as one.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_queue::SegQueue;

use crate::error::Error;
use crate::reactor::{
    Activity, Group, Handle, MOST_REACTORS, Members, Plan, Poller, Record, Schedule,
};
use crate::sys::contain;
use crate::wait::Wait;

type Message<P> = Box<dyn FnOnce(&mut P) + Send>;
type Timed<P> = Box<dyn FnMut(&mut P) -> Activity + Send>;

/// Pollers that move between reactors as one, between polls, as the
/// [scheduler](crate::scheduler) decides. `P` is the main one, and holds the group's state.
///
/// The group ends when the main poller is done, when any of its code panics, when this handle is
/// dropped, or at a shutdown. Messages that it has accepted run first. No method parks but
/// [`stop`](Self::stop).
///
/// ```
/// # use rmi_runtime as rmi;
/// use rmi::poller::{Activity, PollGroup, Poller};
///
/// struct Jobs(Vec<u32>);
///
/// impl Poller for Jobs {
///     fn poll(&mut self) -> Activity {
///         self.0.pop().map_or(Activity::Idle, |_| Activity::Busy)
///     }
/// }
///
/// let runtime = rmi::Runtime::new()?;
/// let group = PollGroup::builder("jobs", Jobs(vec![])).runtime(runtime.handle()).start()?;
/// group.send(|jobs| jobs.0.push(7))?;
/// group.move_to(0)?;
/// group.stop();
/// # Ok::<(), rmi::Error>(())
/// ```
#[must_use = "dropping the handle ends the group; call `detach` to keep it"]
pub struct PollGroup<P> {
    record: Arc<Record>,
    inbox: Arc<SegQueue<Message<P>>>,
    runtime: Handle,
    is_detached: bool,
}

/// The pollers and settings of a [`PollGroup`]. No method parks.
#[must_use]
pub struct PollGroupBuilder<P> {
    name: String,
    parts: Parts<P>,
    reactors: Option<Vec<usize>>,
    runtime: Option<Handle>,
    may_be_skipped: bool,
}

struct Parts<P> {
    main: P,
    others: Vec<Box<dyn Poller + Send>>,
    timed: Vec<(Schedule, Timed<P>)>,
    inbox: Arc<SegQueue<Message<P>>>,
}

impl<P: Poller + Send> PollGroupBuilder<P> {
    /// Adds a poller that is called whenever the main one is.
    pub fn every_turn(mut self, poller: impl Poller + Send) -> Self {
        self.parts.others.push(Box::new(poller));
        self
    }

    /// Adds a function that is given the main poller once every `period`.
    pub fn every(
        mut self,
        period: Duration,
        poll: impl FnMut(&mut P) -> Activity + Send + 'static,
    ) -> Self {
        let schedule = Schedule::every(period);
        self.parts.timed.push((schedule, Box::new(poll)));
        self
    }

    /// Sets the group's *mask*: the reactors that it may run on. The default is all. New groups
    /// take the reactors of their masks in turn.
    pub fn reactors(mut self, reactors: impl IntoIterator<Item = usize>) -> Self {
        let most = MOST_REACTORS;
        self.reactors = Some(reactors.into_iter().take(most * most).collect());
        self
    }

    /// Starts the group on this runtime, and not on the caller's.
    pub fn runtime(mut self, runtime: &Handle) -> Self {
        self.runtime = Some(runtime.clone());
        self
    }

    /// Has the group polled in every turn, however long it has been idle. That suits one that
    /// threads hand work to without a [`wake`](PollGroup::wake).
    pub fn never_skipped(mut self) -> Self {
        self.may_be_skipped = false;
        self
    }

    /// Hands the group to a reactor. Never parks.
    ///
    /// # Errors
    /// If the mask is empty or names no such reactor, the caller is on no runtime and has named
    /// none, or the runtime is shutting down.
    pub fn start(self) -> Result<PollGroup<P>, Error> {
        let runtime = self.runtime.or_else(Handle::try_current);
        let runtime = runtime.ok_or(Error::NotInRuntime)?;
        let shared = runtime.shared();
        let mask = match self.reactors {
            Some(reactors) => shared.mask(reactors)?,
            None => shared.mask(0..runtime.reactors())?,
        };
        // Counted as a task until it is at a door, so that no reactor exits before that.
        if !shared.life.admit_outside(false) {
            return Err(Error::ShutDown);
        }
        let (record, inbox) = (
            shared.groups.add(&self.name, mask),
            Arc::clone(&self.parts.inbox),
        );
        let group = Group::new(
            Arc::clone(&record),
            Box::new(self.parts),
            self.may_be_skipped,
        );
        shared.doors[record.wanted()].admit_group(group);
        shared.finish_outside();
        Ok(PollGroup {
            record,
            inbox,
            runtime,
            is_detached: false,
        })
    }
}

impl<P: Poller + Send> PollGroup<P> {
    /// A group of one poller, to be added to. Metrics and reports use `name`.
    pub fn builder(name: impl Into<String>, main: P) -> PollGroupBuilder<P> {
        PollGroupBuilder {
            name: name.into(),
            parts: Parts {
                main,
                others: Vec::new(),
                timed: Vec::new(),
                inbox: Arc::default(),
            },
            reactors: None,
            runtime: None,
            may_be_skipped: true,
        }
    }
}

impl<P> PollGroup<P> {
    /// Its number in the runtime's [metrics](Handle::metrics), which is never reused.
    pub fn id(&self) -> u64 {
        self.record.id
    }

    /// The reactor that has the group, or `None` while it is on its way and once it has ended.
    /// For code on that reactor, the answer holds until it parks or returns.
    #[inline]
    pub fn reactor(&self) -> Option<usize> {
        self.record.host()
    }

    /// Has `message` run between polls, in scheduler context, wherever the group then is. Each
    /// sender's messages run in order. The queue has no bound.
    ///
    /// # Errors
    /// If the group has ended, or is ending.
    pub fn send(&self, message: impl FnOnce(&mut P) + Send + 'static) -> Result<(), Error> {
        let message = Box::new(message);
        if !self.record.admit() {
            return Err(Error::NoSuchGroup { id: self.id() });
        }
        self.inbox.push(message);
        self.record.nudge(self.runtime.shared());
        Ok(())
    }

    /// Has the group polled at once, even if its reactor is resting.
    pub fn wake(&self) {
        self.record.wake(self.runtime.shared());
    }

    /// Asks for a move after the next poll, and makes `reactor` the group's home. A scheduler other
    /// than `static` may move it on.
    ///
    /// # Errors
    /// If `reactor` is not in the group's mask, or the group has ended.
    pub fn move_to(&self, reactor: usize) -> Result<(), Error> {
        self.record.rehome(self.runtime.shared(), reactor)
    }

    /// Changes the group's mask. If that leaves it outside, it moves after its next poll. A mask
    /// of one reactor keeps a group beside threads that depend on it.
    ///
    /// # Errors
    /// If the mask is empty, or names no such reactor.
    pub fn set_reactors(&self, reactors: impl IntoIterator<Item = usize>) -> Result<(), Error> {
        let shared = self.runtime.shared();
        self.record.confine(shared, shared.mask(reactors)?);
        Ok(())
    }

    /// Ends the group, and parks until its messages have run and its pollers have been dropped.
    #[track_caller]
    pub fn stop(self) {
        let record = Arc::clone(&self.record);
        drop(self);
        record.ended.wait(&Wait::new(&"PollGroup::stop"));
    }

    /// Leaves the group running without a handle.
    pub fn detach(mut self) {
        self.is_detached = true;
    }
}

impl<P> Drop for PollGroup<P> {
    fn drop(&mut self) {
        if !self.is_detached {
            self.record.close();
            self.record.nudge(self.runtime.shared());
        }
    }
}

impl<P: Poller + Send> Members for Parts<P> {
    fn deliver(&mut self) -> Option<Result<(), ()>> {
        let message = self.inbox.pop()?;
        Some(contain(|| message(&mut self.main)).ok_or(()))
    }

    #[inline]
    fn poll(&mut self, mut now: Option<Instant>) -> Activity {
        let main = self.main.poll();
        if main == Activity::Done {
            return main;
        }
        let mut has_worked = main == Activity::Busy;
        let mut stays = |activity| {
            has_worked |= activity != Activity::Idle;
            activity != Activity::Done
        };
        self.others.retain_mut(|poller| stays(poller.poll()));
        self.timed.retain_mut(|(schedule, poll)| {
            !schedule.is_due(&mut now) || stays(poll(&mut self.main))
        });
        if has_worked {
            Activity::Busy
        } else {
            Activity::Idle
        }
    }

    fn plan_rest(&mut self, plan: &mut Plan) -> bool {
        for (schedule, _) in &self.timed {
            plan.wake_by(schedule.due());
        }
        plan.allow(self.main.rest()) && self.others.iter_mut().all(|it| plan.allow(it.rest()))
    }
}

impl<P> fmt::Debug for PollGroup<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PollGroup")
            .field("id", &self.id())
            .field("name", &self.record.name)
            .field("reactor", &self.reactor())
            .finish()
    }
}

impl<P> fmt::Debug for PollGroupBuilder<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PollGroupBuilder")
            .field("name", &self.name)
            .field("reactors", &self.reactors)
            .finish_non_exhaustive()
    }
}
