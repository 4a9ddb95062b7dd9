//! The checks of memory and its limits.

use super::host::Host;
use super::{Finding, Level, ok};

/// What SPDK's subsystems need.
const LEAST_HUGE_MIB: u64 = 864;

/// Enough for the receive slots and buffers of a few reactors.
const LEAST_LOCKED_MIB: u64 = 256;

const CAP_IPC_LOCK: u64 = 1 << 14;

pub(super) fn huge_pages(host: &Host) -> Finding {
    let number = |name| {
        host.field("proc/meminfo", name)
            .and_then(|it| it.parse::<u64>().ok())
            .unwrap_or(0)
    };
    let (page_kib, level) = (
        number("Hugepagesize:"),
        Level::warning_if(cfg!(feature = "spdk")),
    );
    let free_mib = number("HugePages_Free:") * page_kib / 1024;
    let mounts = host.read("proc/mounts").unwrap_or_default();
    if page_kib == 0 {
        level.finding(
            "the kernel has none",
            "SPDK's PCIe drivers need a kernel with hugetlbfs; the rest works with --no-huge",
        )
    } else if free_mib < LEAST_HUGE_MIB {
        let pages = number("HugePages_Total:") + (2 * 1024 * 1024u64).div_ceil(page_kib);
        level.finding(
            format!("{free_mib} MiB are free, and SPDK needs {LEAST_HUGE_MIB} to use them"),
            format!("sysctl -w vm.nr_hugepages={pages}"),
        )
    } else if !mounts
        .lines()
        .any(|line| line.split(' ').nth(2) == Some("hugetlbfs"))
    {
        level.finding(
            "no hugetlbfs is mounted",
            "mkdir -p /dev/hugepages && mount -t hugetlbfs none /dev/hugepages",
        )
    } else {
        ok(format!("{free_mib} MiB are free"))
    }
}

pub(super) fn locked(host: &Host) -> Finding {
    let rights = host
        .field("proc/self/status", "CapEff:")
        .and_then(|it| u64::from_str_radix(&it, 16).ok());
    let limit = host
        .field("proc/self/limits", "Max locked memory")
        .and_then(|it| it.parse::<u64>().ok());
    match limit.filter(|_| rights.is_none_or(|it| it & CAP_IPC_LOCK == 0)) {
        None => ok("there is no limit"),
        Some(bytes) if bytes >> 20 >= LEAST_LOCKED_MIB => {
            ok(format!("the limit is {} MiB", bytes >> 20))
        }
        Some(bytes) => Level::warning_if(cfg!(any(feature = "spdk", feature = "verbs"))).finding(
            format!(
                "the limit is {} KiB, too little for RDMA or VFIO",
                bytes >> 10
            ),
            "ulimit -l unlimited, or LimitMEMLOCK=infinity in the systemd unit",
        ),
    }
}

pub(super) fn mappings(host: &Host) -> Finding {
    let release = host.read("proc/sys/kernel/osrelease").unwrap_or_default();
    let version = Vec::from_iter(
        release
            .split(|it: char| !it.is_ascii_digit())
            .take(2)
            .filter_map(|it| it.parse::<u32>().ok()),
    );
    let limit = host
        .read("proc/sys/vm/max_map_count")
        .and_then(|it| it.parse::<u64>().ok());
    // Two for each stack of the default pool, and some for the program.
    let needed = 2 * rmi_runtime::raw::hosting::most_stacks(16_384, host.cores.len()) as u64 + 2048;
    match limit {
        _ if version[..] >= [6, 13][..] => ok("this kernel guards stacks without using mappings"),
        None => Level::Note.finding(
            "vm.max_map_count cannot be read",
            format!("see that it is at least {needed}"),
        ),
        Some(limit) if limit < needed => Level::Problem.finding(
            format!("vm.max_map_count is {limit}, too few for the default pool of 16,384 threads"),
            "sysctl -w vm.max_map_count=1048576, or lower max_threads",
        ),
        Some(limit) => ok(format!(
            "vm.max_map_count allows about {} threads",
            (limit - 2048) / 2
        )),
    }
}
