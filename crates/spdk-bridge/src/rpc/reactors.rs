//! `framework_get_reactors`.

use std::collections::BTreeMap;
use std::{fs, process};

use serde_json::{Value, json};

use super::threads::{Listed, tick_rate, ticks};
use super::{Method, MethodResult};
use crate::env::numa_node_of;
use crate::host::host;
use crate::internal::IS_26_05_OR_LATER;

/// By CPU: the kernel's ticks in user code, in the kernel, and in interrupts.
type CpuTimes = BTreeMap<usize, [u64; 3]>;

fn cpu_times() -> CpuTimes {
    let parse = |line: &str| {
        let fields = line
            .strip_prefix("cpu")?
            .split(' ')
            .map(|it| it.parse().ok());
        match *fields.collect::<Option<Vec<u64>>>()? {
            [cpu, user, _, system, _, _, hard, soft, ..] => {
                Some((cpu as usize, [user, system, hard + soft]))
            }
            _ => None,
        }
    };
    let text = fs::read_to_string("/proc/stat").unwrap_or_default();
    text.lines().filter_map(parse).collect()
}

fn get_reactors(at_start: &CpuTimes) -> MethodResult<Value> {
    let host = host()?;
    let times = rmi_runtime::spawn_blocking(cpu_times)
        .join()
        .unwrap_or_default();
    let metrics = host.runtime.metrics()?;
    let governor = host
        .runtime
        .scheduler_status()
        .ok()
        .and_then(|it| it.governor);
    let listed = Listed::all(host, metrics.groups);
    let thread = |it: &Listed| {
        json!({
            "name": *it.group.name,
            "id": it.id,
            "cpumask": it.cpumask(host),
            "elapsed": ticks(it.group.settled_for),
        })
    };
    let mut reactors = Vec::new();
    for (index, (core, lcore)) in metrics.cores.iter().zip(&host.lcores).enumerate() {
        let of = |times: &CpuTimes, kind: usize| times.get(&core.cpu).map_or(0, |it| it[kind]);
        let [usr, sys, irq] =
            [0, 1, 2].map(|kind| of(&times, kind).saturating_sub(of(at_start, kind)));
        let threads = listed.iter().filter(|it| it.group.reactor == index);
        let mut reactor = json!({
            "lcore": lcore.id,
            "tid": lcore.own.get().map_or(0, |own| own.tid),
            "busy": ticks(core.total.busy),
            "idle": ticks(core.total.idle),
            "in_interrupt": core.is_asleep || host.has_interrupts,
            "irq": irq,
            "sys": sys,
            "usr": usr,
            "lw_threads": Vec::from_iter(threads.map(thread)),
        });
        // Each release's `spdk_top` takes exactly the keys of its own `spdk_tgt`.
        if IS_26_05_OR_LATER {
            reactor["numa_id"] = numa_node_of(lcore.id).into();
        }
        if let Some(governor) = &governor {
            reactor["core_freq"] = (governor.cores[index].current / 1000).into();
        }
        reactors.push(reactor);
    }
    Ok(json!({ "tick_rate": tick_rate(), "pid": process::id(), "reactors": reactors }))
}

pub(super) fn method() -> Method {
    let at_start = cpu_times();
    Method::new("framework_get_reactors", move |()| get_reactors(&at_start))
}
