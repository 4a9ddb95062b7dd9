//! The message for a stack overflow.

use std::io::Write;

use crate::switch::{Running, size_if_guarded_at};

/// Names the running thread if `address` is in its stack's guard. Neither allocates nor locks.
pub(crate) fn describe_overflow(address: usize, text: &mut dyn Write) -> bool {
    let Some(thread) = Running::thread() else {
        return false;
    };
    let Some(stack_size) = size_if_guarded_at(thread.parker().fiber.stack(), address) else {
        return false;
    };
    let _ = thread.with_header(|task| {
        let name = task.and_then(|task| task.name()).unwrap_or("<unnamed>");
        let name = name[..name.floor_char_boundary(100)].escape_debug();
        write!(text, "\nrmi thread '{name}'")?;
        task.map_or(Ok(()), |task| {
            write!(text, " (spawned at {})", task.spawned_at)
        })
    });
    let _ = writeln!(
        text,
        " has overflowed its stack of {} KiB; raise stack_size, for this thread on rmi::Builder \
         or for all on Runtime::builder()",
        stack_size >> 10
    );
    true
}
