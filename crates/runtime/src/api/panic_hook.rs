//! Wraps the panic hook, so that a thread's panic runs it in scheduler context (invariant 7).
//!
//! There it cannot park, which would make the next panic on the reactor abort the process, and a
//! backtrace has the reactor's large stack to be symbolized on.

use std::panic;
use std::sync::Once;

use crate::simulation::with_world;
use crate::switch::Running;

/// For a new OS thread only: std refuses to change the hook on one that is panicking.
pub(crate) fn install_panic_hook() {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        let inner = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            with_world(|world| world.note_panic(info));
            match Running::thread() {
                Some(thread) => thread.in_scheduler_context(|| {
                    introduce(thread);
                    inner(info);
                }),
                None => inner(info),
            }
        }));
    });
}

/// std's message names only the reactor's OS thread.
fn introduce(thread: Running) {
    thread.with_header(|task| {
        if let Some(task) = task
            && let Some(name) = task.name()
        {
            let at = task.spawned_at;
            eprintln!(
                "\nrmi thread '{}' (spawned at {at}) panicked:",
                name.escape_debug()
            );
        }
    });
}
