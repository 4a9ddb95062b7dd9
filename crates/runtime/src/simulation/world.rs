//! The reactors of a simulation, and the choice of which steps next.

use std::any::{Any, TypeId};
use std::cell::{Cell, RefCell};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::panic::PanicHookInfo;
use std::rc::Rc;
use std::time::{Duration, Instant};

use crate::reactor::{Handle, Reactor, Step};
use crate::switch::{CALLS_PER_SLICE, Parker, Running};
use crate::sys::clock;
use crate::sys::clock::random_below;
use crate::wait::Summary;

/// A step takes up to this long, divided among the reactors that could have run at the same time.
const STEP_NANOS: usize = 2000;

/// After one step in this many a reactor loses its CPU, for up to `HICCUP_NANOS`.
const HICCUP_ONE_IN: usize = 64;
const HICCUP_NANOS: usize = 100_000;

std::thread_local! {
    static WORLD: RefCell<Option<Rc<World>>> = const { RefCell::new(None) };
    static HAS_LEAKED: Cell<bool> = const { Cell::new(false) };
}

/// Whether a simulation on the calling OS thread has left a reactor behind.
pub fn has_leaked() -> bool {
    HAS_LEAKED.get()
}

pub(crate) fn with_world<R>(f: impl FnOnce(&World) -> R) -> Option<R> {
    let world = WORLD.try_with(|world| world.borrow().clone()).ok()??;
    Some(f(&world))
}

struct Actor {
    reactor: Rc<Reactor>,
    machine: usize,
    away_until: Option<Instant>,
    /// Set while it has nothing to do.
    nap: Option<Nap>,
    /// Idle steps in a row after which a poller allowed no sleep.
    spins: u32,
    /// When it is to poll.
    marks: BinaryHeap<Reverse<Instant>>,
}

struct Nap {
    until: Option<Instant>,
    /// For one that would spin, so does any work after this much.
    work: Option<u64>,
}

#[derive(Default)]
pub(crate) struct World {
    actors: RefCell<Vec<Actor>>,
    /// The machine of the reactor that is stepping.
    pub(crate) machine: Cell<usize>,
    working_steps: Cell<u64>,
    /// A thread is preempted after one blocking call in this many. Each seed has its own.
    preempts_one_in: usize,
    runnable: RefCell<Vec<usize>>,
    pub(crate) locals: RefCell<BTreeMap<TypeId, Rc<dyn Any>>>,
    /// With its machine.
    pub(crate) first_panic: RefCell<Option<(usize, String)>>,
    pub(crate) paused: RefCell<Vec<usize>>,
    /// The ids of the runtimes that have left a reactor behind.
    leaked: RefCell<BTreeSet<u64>>,
    /// Each with its time.
    pub(crate) crashes: RefCell<Vec<(usize, Instant)>>,
}

impl World {
    /// Makes the calling OS thread a new simulation's.
    pub(crate) fn begin(seed: u64) -> Rc<Self> {
        clock::become_virtual(seed);
        let world = Self {
            preempts_one_in: [1, 2, 4, 16, 256][random_below(5)],
            ..Self::default()
        };
        let world = Rc::new(world);
        drop(WORLD.replace(Some(Rc::clone(&world))));
        world
    }

    pub(crate) fn add(&self, reactor: Reactor, machine: usize) {
        self.actors.borrow_mut().push(Actor {
            reactor: Rc::new(reactor),
            machine,
            away_until: None,
            nap: None,
            spins: 0,
            marks: BinaryHeap::new(),
        });
    }

    pub(crate) fn note_panic(&self, info: &PanicHookInfo<'_>) {
        let thread = Running::thread().and_then(|it| Summary::of(it.parker()));
        let who = thread.map_or_else(
            || "code in scheduler context".to_owned(),
            |it| it.identity(),
        );
        self.first_panic
            .borrow_mut()
            .get_or_insert((self.machine.get(), format!("{who} {info}")));
    }

    pub(crate) fn halt(&self, machine: usize) {
        self.crashes.borrow_mut().push((machine, clock::now()));
        self.paused.borrow_mut().retain(|&it| it != machine);
        let mut actors = self.actors.borrow_mut();
        actors
            .extract_if(.., |it| it.machine == machine)
            .for_each(|it| self.leak(it));
    }

    /// Ends the run. Later runs do not pay for its leaked threads in their searches for deadlocks.
    pub(crate) fn halt_all(&self) {
        self.actors.take().into_iter().for_each(|it| self.leak(it));
        let leaked = self.leaked.take();
        if !leaked.is_empty() {
            Parker::unlist(|it| leaked.contains(&it.label.runtime()));
        }
    }

    fn leak(&self, actor: Actor) {
        HAS_LEAKED.set(true);
        self.leaked
            .borrow_mut()
            .insert(actor.reactor.handle.shared().id);
        std::mem::forget(actor);
    }

    pub(crate) fn poll_at(&self, key: usize, time: Instant) {
        let mut actors = self.actors.borrow_mut();
        if let Some(actor) = actors
            .iter_mut()
            .find(|it| Rc::as_ptr(&it.reactor).addr() == key)
        {
            actor.marks.push(Reverse(time));
        }
    }

    /// Those that have a reactor left, each with its machine.
    pub(crate) fn runtimes(&self) -> Vec<(usize, Handle)> {
        let mut runtimes = Vec::from_iter(
            self.actors
                .borrow()
                .iter()
                .map(|it| (it.machine, it.reactor.handle.clone())),
        );
        runtimes.dedup();
        runtimes
    }

    pub(crate) fn reactors(&self) -> Vec<Rc<Reactor>> {
        self.actors
            .borrow()
            .iter()
            .map(|it| Rc::clone(&it.reactor))
            .collect()
    }

    /// Lets one reactor take a turn, or else time pass. Returns false if nothing can ever happen.
    pub(crate) fn step(&self) -> bool {
        let now = clock::now();
        let (chosen, rivals) = match self.choose(now) {
            Ok(choice) => choice,
            Err(next) => return next.map(clock::advance_to).is_some(),
        };
        let reactor = {
            let actor = &self.actors.borrow()[chosen];
            self.machine.set(actor.machine);
            Rc::clone(&actor.reactor)
        };
        let calls = (0..CALLS_PER_SLICE)
            .take_while(|_| random_below(self.preempts_one_in) > 0)
            .count();
        let step = reactor.step([1, 1, 2, 8][random_below(4)], calls as u32);
        clock::advance_to(
            now + Duration::from_nanos(1 + (random_below(STEP_NANOS) / rivals) as u64),
        );
        self.note(reactor, step);
        true
    }

    /// A runnable reactor, and how many there are. The error is when there will be one.
    fn choose(&self, now: Instant) -> Result<(usize, usize), Option<Instant>> {
        let (mut next, mut runnable) = (None::<Instant>, self.runnable.borrow_mut());
        runnable.clear();
        for (position, actor) in self.actors.borrow_mut().iter_mut().enumerate() {
            if self.paused.borrow().contains(&actor.machine) {
                continue;
            }
            let reactor = &actor.reactor;
            actor.away_until.take_if(|until| *until <= now);
            let mut is_marked = false;
            while actor.marks.peek().is_some_and(|mark| mark.0 <= now) {
                is_marked = actor.marks.pop().is_some();
            }
            if let Some(&Reverse(due)) = actor.marks.peek() {
                next = Some(next.map_or(due, |next| next.min(due)));
            }
            actor.nap.take_if(|nap| {
                reactor.is_roused()
                    || nap.until.is_some_and(|until| until <= now)
                    || is_marked && reactor.has_pollers()
                    || nap
                        .work
                        .is_some_and(|work| work != self.working_steps.get())
            });
            match (actor.away_until, &actor.nap) {
                (None, None) => runnable.push(position),
                (_, Some(Nap { until: None, .. })) => {}
                (
                    _,
                    &Some(Nap {
                        until: Some(due), ..
                    }),
                )
                | (Some(due), None) => next = Some(next.map_or(due, |next| next.min(due))),
            }
        }
        match runnable.len() {
            0 => Err(next),
            count => Ok((runnable[random_below(count)], count)),
        }
    }

    /// The step may have started and halted others, so positions have changed.
    fn note(&self, reactor: Rc<Reactor>, step: Step) {
        let mut actors = self.actors.borrow_mut();
        let Some(position) = actors
            .iter()
            .position(|it| Rc::ptr_eq(&it.reactor, &reactor))
        else {
            return;
        };
        let (actor, now) = (&mut actors[position], clock::now());
        let spins = std::mem::take(&mut actor.spins);
        match step {
            Step::Worked => {
                self.working_steps.update(|steps| steps + 1);
                if random_below(HICCUP_ONE_IN) == 0 {
                    actor.away_until =
                        Some(now + Duration::from_nanos(random_below(HICCUP_NANOS) as u64));
                }
            }
            Step::Sleeps(until) => actor.nap = Some(Nap { until, work: None }),
            // Spinning for an hour would take as long here, so it is polled ever more rarely.
            Step::Spins(due) => {
                actor.spins = spins + 1;
                let again = now + Duration::from_micros(1 << (spins / 2).min(16));
                let (until, work) = (
                    Some(due.map_or(again, |due| due.min(again))),
                    Some(self.working_steps.get()),
                );
                actor.nap = Some(Nap { until, work });
            }
            Step::Stopped => {
                actors.remove(position);
                drop(actors);
                let runtime = reactor.handle.clone();
                drop(reactor);
                runtime.shared().note_exit();
            }
        }
    }
}
