//! A dump as text, with like threads grouped.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use super::dump::{Dump, ThreadInfo, ThreadState};
use crate::error::{cpu_list, printable};

const MOST_NAMES: usize = 4;

impl fmt::Display for Dump {
    /// A dump may have come from another process, so all of its text is escaped.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = fmt::from_fn(|f| self.write_all(f)).to_string();
        f.write_str(&Vec::from_iter(text.split('\n').map(printable)).join("\n"))
    }
}

impl Dump {
    /// Running threads come first, and then the rarest kinds, which are the likeliest to matter.
    fn write_all(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} thread(s), {} waiting task(s)",
            self.threads.len(),
            self.waiting_tasks
        )?;
        for reactor in &self.stuck_reactors {
            write!(
                f,
                "\nreactor {reactor} is stuck, so only what it runs has a backtrace"
            )?;
        }
        for cycle in &self.deadlocks {
            write!(f, "\n\nDEADLOCK:")?;
            cycle
                .iter()
                .try_for_each(|line| write!(f, "\n  {}", printable(line)))?;
        }
        let mut kinds = BTreeMap::<_, Vec<&ThreadInfo>>::new();
        for it in &self.threads {
            let kind = (
                it.state,
                &it.spawned_at,
                &it.parked_at,
                &it.waits_for,
                it.has_deadline,
                &it.locks,
                it.backtrace,
            );
            kinds.entry(kind).or_default().push(it);
        }
        let mut groups = Vec::from_iter(kinds.into_values());
        groups.sort_by_key(|group| (group[0].state != ThreadState::Running, group.len()));
        for group in groups {
            write_group(f, &group)?;
            let frames = group[0].backtrace.and_then(|it| self.backtraces.get(it));
            frames
                .into_iter()
                .flatten()
                .try_for_each(|frame| write!(f, "\n    {frame}"))?;
        }
        Ok(())
    }
}

/// Those that have waited longest come first.
fn write_requests(f: &mut fmt::Formatter<'_>, group: &[&ThreadInfo]) -> fmt::Result {
    let mut busy = Vec::from_iter(group.iter().filter(|it| !it.doing.is_empty()));
    let waited = |it: &ThreadInfo| it.parked_seconds.unwrap_or(0.0);
    busy.sort_by(|a, b| waited(b).total_cmp(&waited(a)));
    for thread in busy.iter().take(MOST_NAMES) {
        write!(f, "\n  in {}", printable(&thread.doing.join(", for ")))?;
    }
    match busy.len().saturating_sub(MOST_NAMES) {
        0 => Ok(()),
        others => write!(f, "\n  and {others} more, which --json lists"),
    }
}

fn write_group(f: &mut fmt::Formatter<'_>, group: &[&ThreadInfo]) -> fmt::Result {
    let first = group[0];
    let names = BTreeSet::from_iter(
        group
            .iter()
            .map(|it| it.name.as_deref().unwrap_or("<unnamed>")),
    );
    let shown = Vec::from_iter(
        names
            .iter()
            .take(MOST_NAMES)
            .map(|name| format!("'{}'", printable(name))),
    );
    write!(f, "\n\n{} x {}", group.len(), shown.join(", "))?;
    if names.len() > MOST_NAMES {
        write!(f, " and {} other names", names.len() - MOST_NAMES)?;
    }
    match Vec::from_iter(BTreeSet::from_iter(
        group.iter().filter_map(|it| it.reactor),
    )) {
        reactors if reactors.is_empty() => write!(f, " on a spawn_blocking helper")?,
        reactors => write!(f, " on reactor {}", cpu_list(&reactors))?,
    }
    write!(f, ", spawned at {}\n  ", first.spawned_at)?;
    match (first.state, &first.waits_for, &first.parked_at) {
        (_, Some(reason), Some(at)) => write!(f, "parked in {reason} at {at}")?,
        (ThreadState::Running, ..) => write!(f, "running")?,
        _ => write!(f, "ready to run")?,
    }
    let times = || group.iter().filter_map(|it| it.parked_seconds);
    if let (Some(least), Some(most)) = (times().reduce(f64::min), times().reduce(f64::max)) {
        match most - least < 0.1 {
            true => write!(f, " for {most:.1} s")?,
            false => write!(f, " for {least:.1} to {most:.1} s")?,
        }
    }
    if first.has_deadline {
        write!(f, ", with a deadline")?;
    }
    write_requests(f, group)?;
    first
        .locks
        .iter()
        .try_for_each(|at| write!(f, "\n  holds a lock taken at {at}"))?;
    match group
        .iter()
        .max_by_key(|it| it.peak_stack_bytes)
        .filter(|it| it.stack_bytes > 0)
    {
        Some(it) => write!(
            f,
            "\n  peak stack use {} of {} KiB",
            it.peak_stack_bytes >> 10,
            it.stack_bytes >> 10
        ),
        None => Ok(()),
    }
}
