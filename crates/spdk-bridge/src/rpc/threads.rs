//! The `thread_*` methods. Every poll group is a thread to them, whether it is SPDK's or not.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use rmi_runtime::raw::hosting::set_group_reactors;
use rmi_runtime::scheduler::GroupMetrics;
use rmi_values::Cores;
use serde::Deserialize;
use serde_json::{Value, json};

use super::methods::Invalid;
use super::{Method, MethodResult};
use crate::host::{Host, host};
use crate::internal::{self, Contents, PollerFacts};
use crate::spdk_thread::{Note, Thread};
use crate::sys;

/// Added to the id of a group that is not SPDK's, to keep it apart from SPDK's own numbers.
const NATIVE_IDS: u64 = 1_000_000;

pub(super) struct Listed {
    pub(super) id: u64,
    pub(super) group: GroupMetrics,
    note: Option<Arc<Note>>,
}

impl Listed {
    pub(super) fn all(host: &Host, groups: Vec<GroupMetrics>) -> Vec<Self> {
        let notes = Vec::from_iter(host.threads().values().cloned());
        let list = |group: GroupMetrics| {
            let note = notes
                .iter()
                .find(|it| it.group_id() == Some(group.id))
                .cloned();
            let id = note.as_ref().map_or(NATIVE_IDS + group.id, |note| note.id);
            Self { id, group, note }
        };
        groups.into_iter().map(list).collect()
    }

    /// In hexadecimal, as SPDK writes it.
    pub(super) fn cpumask(&self, host: &Host) -> String {
        let lcores = self.group.reactors.iter().map(|&it| host.lcores[it].id);
        format!("{:x}", lcores.fold(0u128, |mask, lcore| mask | 1 << lcore))
    }

    /// A group that is not SPDK's shows as one poller.
    fn native_contents(&self) -> Contents {
        let poller = PollerFacts {
            name: self.group.name.to_string(),
            id: 1,
            state: "waiting".to_owned(),
            run_count: self.group.polls,
            busy_count: self.group.busy_polls,
            period_ticks: None,
        };
        Contents {
            active_pollers: vec![poller],
            ..Contents::default()
        }
    }
}

pub(super) fn tick_rate() -> u64 {
    // SAFETY: the environment has been set up.
    unsafe { sys::spdk_get_ticks_hz() }
}

pub(super) fn ticks(time: Duration) -> u64 {
    (time.as_nanos() * u128::from(tick_rate()) / 1_000_000_000) as u64
}

/// Asks all threads at once, and leaves out those that exit meanwhile.
fn survey(describe: impl Fn(&Host, &Listed, Contents) -> Value) -> MethodResult<Value> {
    let host = host()?;
    let listed = Listed::all(host, host.runtime.metrics()?.groups);
    // SAFETY: `visit` calls it on the thread, between polls.
    let ask = |note: &Arc<Note>| note.visit(|thread| unsafe { internal::contents_of(thread) });
    let answers = Vec::from_iter(listed.iter().map(|it| it.note.as_ref().map(ask)));
    let mut threads = Vec::new();
    for (listed, answer) in listed.iter().zip(answers) {
        match answer.map(|answer| answer.read()) {
            Some(Ok(contents)) => threads.push(describe(host, listed, contents?)),
            Some(Err(_)) => {}
            None => threads.push(describe(host, listed, listed.native_contents())),
        }
    }
    Ok(json!({ "tick_rate": tick_rate(), "threads": threads }))
}

fn stats(host: &Host, listed: &Listed, contents: Contents) -> Value {
    json!({
        "name": *listed.group.name,
        "id": listed.id,
        "cpumask": listed.cpumask(host),
        "busy": ticks(listed.group.total.busy),
        "idle": ticks(listed.group.total.idle),
        "active_pollers_count": contents.active_pollers.len(),
        "timed_pollers_count": contents.timed_pollers.len(),
        "paused_pollers_count": contents.paused_pollers.len(),
    })
}

fn pollers(_: &Host, listed: &Listed, contents: Contents) -> Value {
    json!({
        "name": *listed.group.name,
        "id": listed.id,
        "active_pollers": contents.active_pollers,
        "timed_pollers": contents.timed_pollers,
        "paused_pollers": contents.paused_pollers,
    })
}

fn channels(_: &Host, listed: &Listed, contents: Contents) -> Value {
    json!({ "name": *listed.group.name, "io_channels": contents.io_channels })
}

pub(super) fn find(host: &Host, id: u64) -> MethodResult<Listed> {
    let all = Listed::all(host, host.runtime.metrics()?.groups);
    let found = all.into_iter().find(|it| it.id == id);
    Ok(found.ok_or_else(|| {
        Invalid(format!(
            "there is no thread {id}; thread_get_stats lists them"
        ))
    })?)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Cpumask {
    id: u64,
    cpumask: String,
}

fn set_cpumask(Cpumask { id, cpumask }: Cpumask) -> MethodResult<()> {
    let host = host()?;
    let Listed { group, note, .. } = find(host, id)?;
    let Cores(wanted) = rmi_values::mask(&cpumask)
        .map_err(|cause| Invalid(format!("cpumask `{cpumask}`: {cause}")))?;
    let is_wanted = |&reactor: &usize| wanted.contains(&(host.lcores[reactor].id as usize));
    let reactors = Vec::from_iter((0..host.lcores.len()).filter(is_wanted));
    if reactors.is_empty() {
        let lcores = Vec::from_iter(host.lcores.iter().map(|it| it.id));
        return Err(Invalid(format!(
            "cpumask `{cpumask}` names none of the reactors, which are {lcores:?}"
        ))
        .into());
    }
    if let Some(note) = note {
        let lcores = Vec::from_iter(reactors.iter().map(|&it| host.lcores[it].id));
        let stays = reactors.contains(&group.reactor);
        let set = move |thread: Thread| {
            let mut mask = sys::spdk_cpuset::default();
            // SAFETY: it is the current thread, and SPDK copies the mask.
            unsafe {
                lcores
                    .iter()
                    .for_each(|&it| sys::spdk_cpuset_set_cpu(&mut mask, it, true));
                (stays || !sys::spdk_thread_is_bound(thread.as_ptr()))
                    && sys::spdk_thread_set_cpumask(&mut mask) == 0
            }
        };
        if !note
            .visit(set)
            .read()
            .map_err(|_| "the thread has exited")?
        {
            let why = note.owner.map_or(
                "it is bound",
                |_| "that reactor's threads keep their channels on it",
            );
            let lcore = host.lcores[group.reactor].id;
            return Err(Invalid(format!(
                "thread `{}` stays on lcore {lcore}, since {why}",
                group.name
            ))
            .into());
        }
        return Ok(());
    }
    Ok(set_group_reactors(&host.runtime, group.id, &reactors)?)
}

pub(super) fn methods() -> [Method; 4] {
    [
        Method::new("thread_get_stats", |()| survey(stats)),
        Method::new("thread_get_pollers", |()| survey(pollers)),
        Method::new("thread_get_io_channels", |()| survey(channels)),
        Method::new("thread_set_cpumask", set_cpumask),
    ]
}
