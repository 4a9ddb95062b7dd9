//! A reactor cut down to one thread, so that loom can explore the real parking code.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use super::context;
use super::core::Core;
use super::mailbox::Mailbox;
use super::parker::Parker;
use super::priority::Priority;
use super::stack::Stack;

/// Explores every execution of `test` with at most `preemptions` preemptions.
pub fn explore(preemptions: usize, test: impl Fn() + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(preemptions);
    model.max_branches = 20_000;
    model.check(test);
}

/// Makes the calling loom thread a reactor that never polls when idle, and runs `body` as its
/// only thread. Every timer is due at once.
pub fn on_reactor<R: 'static>(body: impl FnOnce() -> R + 'static) -> R {
    let core = Core::new(Arc::new(Mailbox::new().unwrap()));
    let result = Rc::new(Cell::new(None));
    let slot = Rc::clone(&result);
    let body = move |_| {
        let body = std::panic::AssertUnwindSafe(body);
        slot.set(Some(std::panic::catch_unwind(body)));
    };
    context::enter(&core, || {
        let stack = Stack::alone(256 << 10).unwrap();
        let started = core.start(Parker::obtain(), stack, Priority::Normal, body);
        let finished = Cell::new(started.is_some());
        while !finished.get() {
            core.gather();
            match core.next_deadline() {
                Some(deadline) => core.fire_timers(deadline),
                None if core.has_ready(Priority::Normal) => {}
                None => _ = core.mailbox().sleep(|| false, &[], None),
            }
            core.begin_step(1);
            core.run_ready(Priority::Normal, &|_, _| finished.set(true));
        }
    });
    let outcome = result.take().unwrap();
    outcome.unwrap_or_else(|payload| std::panic::resume_unwind(payload))
}
