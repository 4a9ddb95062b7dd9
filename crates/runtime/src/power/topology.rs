//! What sysfs says of a CPU's place and speed.

use std::fs;
use std::path::Path;

use super::metrics::CoreMetrics;

pub(super) const CPUS: &str = "/sys/devices/system/cpu";

/// The number that a file begins with.
pub(super) fn first_number(path: &Path) -> Option<u64> {
    let text = fs::read_to_string(path).ok()?;
    text.split(|it: char| !it.is_ascii_digit())
        .next()?
        .parse()
        .ok()
}

/// Whatever the kernel leaves out makes the CPUs look alike and unrelated.
pub(super) fn describe(root: &Path, cpus: &[usize]) -> Vec<CoreMetrics> {
    let folder = |cpu: usize| root.join(format!("cpu{cpu}"));
    // Each has a unit of its own, and a kernel may give all CPUs the same figure in one of them.
    let measures = [
        "cpu_capacity",
        "acpi_cppc/highest_perf",
        "cpufreq/cpuinfo_max_freq",
    ];
    let of_all = |file| {
        cpus.iter()
            .map(|&cpu| first_number(&folder(cpu).join(file)))
            .collect()
    };
    let differ = |figures: &Vec<u64>| figures.iter().any(|&it| it != figures[0]);
    let capacities = measures.into_iter().filter_map(of_all).find(differ);
    let core = |(index, &cpu): (usize, &usize)| {
        let mut entries = fs::read_dir(folder(cpu)).into_iter().flatten().flatten();
        let node =
            entries.find_map(|it| it.file_name().to_str()?.strip_prefix("node")?.parse().ok());
        let sibling = first_number(&folder(cpu).join("topology/thread_siblings_list"));
        CoreMetrics {
            cpu,
            node: node.unwrap_or(0),
            physical_core: sibling.map_or(cpu, |first| first as usize),
            capacity: capacities.as_ref().map_or(0, |all| all[index]),
            ..CoreMetrics::default()
        }
    };
    cpus.iter().enumerate().map(core).collect()
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn nodes_siblings_and_the_first_measure_that_differs_are_read() {
        let _limit = rmi_testkit::time_limit();
        let root = tempfile::tempdir().unwrap();
        for (cpu, node, siblings, top) in [
            (0, 0, "0,64", 166),
            (64, 0, "0,64", 166),
            (3, 1, "2-3", 236),
        ] {
            for (file, text) in [
                (&*format!("node{node}/cpulist"), ""),
                ("topology/thread_siblings_list", siblings),
                ("cpu_capacity", "1024"),
                ("acpi_cppc/highest_perf", &top.to_string()),
            ] {
                let path = root.path().join(format!("cpu{cpu}/{file}"));
                fs::create_dir_all(path.parent().unwrap()).unwrap();
                fs::write(path, format!("{text}\n")).unwrap();
            }
        }
        let facts = |cpus: &[usize]| {
            let cores = describe(root.path(), cpus).into_iter();
            Vec::from_iter(cores.map(|it| (it.cpu, it.node, it.physical_core, it.capacity)))
        };
        assert_eq!(facts(&[64, 3]), [(64, 0, 0, 166), (3, 1, 2, 236)]);
        assert_eq!(facts(&[3, 9]), [(3, 1, 2, 0), (9, 0, 9, 0)]);
    }
}
