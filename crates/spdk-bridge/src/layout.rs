//! The cores and the memory that DPDK is given.

use std::fs;

/// DPDK's default `RTE_MAX_LCORE`.
pub(crate) const MOST_LCORES: usize = 128;

/// An lcore for each reactor. It is the CPU's number where that can be, since SPDK's masks name
/// lcores and their users mean CPUs. `None` if there are too many reactors.
pub(crate) fn lcores(cpus: &[usize]) -> Option<Vec<u32>> {
    let mut spare = (0..MOST_LCORES).filter(|lcore| !cpus.contains(lcore));
    let lcore =
        |(index, &cpu): (usize, &usize)| match cpu < MOST_LCORES && !cpus[..index].contains(&cpu) {
            true => Some(cpu as u32),
            false => Some(spare.next()? as u32),
        };
    cpus.iter().enumerate().map(lcore).collect()
}

/// The argument of DPDK's `--lcores`.
pub(crate) fn lcore_map(lcores: &[u32], cpus: &[usize]) -> String {
    let pairs = lcores
        .iter()
        .zip(cpus)
        .map(|(lcore, cpu)| format!("{lcore}@{cpu}"));
    Vec::from_iter(pairs).join(",")
}

fn read(path: &str) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

pub(crate) fn free_huge_bytes() -> usize {
    free_in(&read("/proc/meminfo"))
}

fn free_in(meminfo: &str) -> usize {
    let field = |name: &str| {
        let value = meminfo
            .lines()
            .find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
        value
            .and_then(|value| value.parse::<usize>().ok())
            .unwrap_or(0)
    };
    field("HugePages_Free:") * field("Hugepagesize:") * 1024
}

/// Why this process cannot have `needed` bytes of huge pages, if it cannot.
pub(crate) fn obstacle_to_huge_pages(is_root: bool, needed: usize) -> Option<String> {
    judge(
        is_root,
        &read("/proc/meminfo"),
        &read("/proc/mounts"),
        needed,
    )
}

fn judge(is_root: bool, meminfo: &str, mounts: &str, needed: usize) -> Option<String> {
    let free = free_in(meminfo);
    if free < needed {
        Some(format!(
            "{} MiB of huge pages are free, and {} are needed",
            free >> 20,
            needed >> 20
        ))
    } else if !mounts
        .lines()
        .any(|line| line.split(' ').nth(2) == Some("hugetlbfs"))
    {
        Some("no hugetlbfs is mounted".to_owned())
    } else {
        (!is_root).then(|| "the process is not root's".to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rmi_testkit::time_limit;

    #[test]
    fn an_lcore_is_its_cpu_unless_that_is_taken_or_too_large() {
        let _limit = time_limit();
        let cpus = [2, 0, 2, 200];
        assert_eq!(
            lcore_map(&lcores(&cpus).unwrap(), &cpus),
            "2@2,0@0,1@2,3@200"
        );
        assert!(lcores(&Vec::from_iter(0..128)).is_some());
        assert!(lcores(&Vec::from_iter(0..129)).is_none());
    }

    #[test]
    fn huge_pages_need_enough_free_ones_a_mount_and_root() {
        let _limit = time_limit();
        let meminfo = "HugePages_Free:      300\nHugepagesize:       2048 kB\n";
        let mounts = "none /dev/hugepages hugetlbfs rw 0 0\n";
        assert_eq!(judge(true, meminfo, mounts, 512 << 20), None);
        for (obstacle, text) in [
            (
                judge(true, meminfo, mounts, 1 << 30),
                "600 MiB of huge pages are free, and 1024",
            ),
            (judge(true, "", mounts, 512 << 20), "0 MiB"),
            (judge(true, meminfo, "", 512 << 20), "hugetlbfs"),
            (judge(false, meminfo, mounts, 512 << 20), "root"),
        ] {
            assert!(obstacle.unwrap().contains(text));
        }
    }
}
