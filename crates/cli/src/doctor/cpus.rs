//! The checks of the reactors' CPUs.

use std::collections::BTreeSet;

use super::host::{Host, cpus_in, list_of};
use super::{Finding, Level, ok};

const CPUS: &str = "sys/devices/system/cpu";

pub(super) fn allowed(host: &Host) -> Finding {
    let allowed = list_of(host.allowed.iter().copied());
    let refused = list_of(
        host.cores
            .iter()
            .copied()
            .filter(|it| !host.allowed.contains(it)),
    );
    if !refused.is_empty() {
        let fix = format!(
            "choose among {allowed}, or start the service under `taskset -c {}` in a cpuset that has them",
            list_of(host.allowed.iter().chain(&host.cores).copied())
        );
        return Level::Problem.finding(format!("this process may not use CPU {refused}"), fix);
    }
    let group = host.field("proc/self/cgroup", "0::").unwrap_or_default();
    let quota = host
        .read(&format!("sys/fs/cgroup{group}/cpu.max"))
        .and_then(|text| {
            let (quota, period) = text.split_once(' ')?;
            Some(quota.parse::<f64>().ok()? / period.parse::<f64>().ok()?)
        });
    match quota.filter(|&quota| quota < host.cores.len() as f64) {
        Some(quota) => Level::Warning.finding(
            format!("{allowed}, but the cgroup's quota is {quota:.1} CPUs, so busy reactors will be throttled"),
            "raise cpu.max, or use fewer cores",
        ),
        None => ok(allowed),
    }
}

pub(super) fn isolated(host: &Host) -> Finding {
    let isolated = cpus_in(&host.read(&format!("{CPUS}/isolated")).unwrap_or_default());
    match list_of(
        host.cores
            .iter()
            .copied()
            .filter(|it| !isolated.contains(it)),
    ) {
        shared if shared.is_empty() => ok("every reactor's CPU is isolated"),
        shared => {
            // The kernel needs one CPU for itself.
            let chosen = Some(list_of(host.cores.iter().copied().filter(|&it| it != 0)))
                .filter(|it| !it.is_empty());
            let fix = chosen.map_or_else(
                || "for the steadiest latency, run the reactors on isolated CPUs other than 0".to_owned(),
                |cpus| format!("for the steadiest latency, boot with isolcpus={cpus} nohz_full={cpus}, and run the reactors there"),
            );
            Level::Note.finding(format!("other processes may run on CPU {shared}"), fix)
        }
    }
}

pub(super) fn interrupts(host: &Host) -> Finding {
    let table = host.read("proc/interrupts").unwrap_or_default();
    let lands_on_a_reactor = |line: &str| {
        let (number, counts) = line.trim().split_once(':')?;
        counts
            .split_whitespace()
            .map_while(|it| it.parse::<u64>().ok())
            .find(|&count| count > 0)?;
        let read = |file| {
            host.read(&format!("proc/irq/{number}/{file}"))
                .filter(|it| !it.is_empty())
        };
        let cpus = cpus_in(&read("effective_affinity_list").or_else(|| read("smp_affinity_list"))?);
        cpus.iter()
            .any(|it| host.cores.contains(it))
            .then(|| number.to_owned())
    };
    let numbers = Vec::from_iter(table.lines().filter_map(lands_on_a_reactor));
    let online = cpus_in(&host.read(&format!("{CPUS}/online")).unwrap_or_default());
    let others = list_of(online.into_iter().filter(|it| !host.cores.contains(it)));
    let more = if numbers.len() > 8 { " ..." } else { "" };
    let found = format!(
        "{} device interrupt(s) go to the reactors' CPUs: {}{more}",
        numbers.len(),
        numbers[..numbers.len().min(8)].join(" ")
    );
    match () {
        () if table.is_empty() => Level::Note.finding("/proc/interrupts cannot be read", "run this on the host itself, not in a container"),
        () if numbers.is_empty() => ok("no device interrupt goes to the reactors' CPUs"),
        () if others.is_empty() => Level::Note.finding(found, "leave a CPU out of the reactors' for them"),
        () => Level::Warning.finding(found, format!("for each, `echo {others} >/proc/irq/N/smp_affinity_list`; and keep irqbalance off those CPUs")),
    }
}

pub(super) fn frequency(host: &Host) -> Finding {
    let read = |cpu: usize, file| host.read(&format!("{CPUS}/cpu{cpu}/cpufreq/{file}"));
    let khz = |cpu, file| read(cpu, file)?.parse::<u64>().ok();
    let those =
        |is: &dyn Fn(usize) -> bool| list_of(host.cores.iter().copied().filter(|&cpu| is(cpu)));
    let governors = BTreeSet::from_iter(
        host.cores
            .iter()
            .filter_map(|&cpu| read(cpu, "scaling_governor")),
    );
    let slow = those(&|cpu| read(cpu, "scaling_governor").is_some_and(|it| it != "performance"));
    // Boost can put the hardware's figure above the highest cap.
    let capped = those(&|cpu| {
        khz(cpu, "scaling_max_freq")
            .zip(khz(cpu, "cpuinfo_max_freq"))
            .is_some_and(|(cap, top)| cap * 3 < top * 2)
    });
    match () {
        () if governors.is_empty() => ok("the CPUs have no frequency control"),
        () if !capped.is_empty() => Level::Warning.finding(
            format!("CPU {capped} is capped well below its top frequency"),
            "unless the dynamic scheduler is running, write cpuinfo_max_freq to scaling_max_freq",
        ),
        () if !slow.is_empty() => Level::Warning.finding(
            format!("the governors are {}", Vec::from_iter(governors).join(", ")),
            format!("cpupower -c {slow} frequency-set -g performance"),
        ),
        () => ok("the governor is performance"),
    }
}

pub(super) fn numa(host: &Host) -> Finding {
    let nodes = host
        .entries("sys/devices/system/node")
        .into_iter()
        .filter_map(|node| {
            let cpus = cpus_in(&host.read(&format!("sys/devices/system/node/{node}/cpulist"))?);
            let ours = list_of(cpus.into_iter().filter(|it| host.cores.contains(it)));
            (!ours.is_empty()).then(|| format!("{node} has {ours}"))
        });
    match Vec::from_iter(nodes) {
        nodes if nodes.len() < 2 => ok("the reactors are on one node"),
        nodes => Level::Note.finding(
            format!("the reactors span nodes: {}", nodes.join(", ")),
            "if one node is enough, use that of your devices: /sys/bus/pci/devices/ADDRESS/numa_node",
        ),
    }
}
