//! `rmi doctor`, on made-up hosts and on this one.

use std::fs;

use serde_json::Value;

use crate::served::*;

const PORT: &str = "sys/class/infiniband/mlx5_0/ports/1";
const DISK: &str = "sys/bus/pci/devices/0000:01:00.0";
const CPUFREQ: &str = "sys/devices/system/cpu/cpu2/cpufreq";

/// Each file, with its text on a well-tuned host and on a neglected one.
fn host(place: &ServeSandbox, is_tuned: bool) {
    let files: &[(&str, &str, &str)] = &[
        (
            "proc/self/status",
            "CapEff:\t0\nCpus_allowed_list:\t0-3",
            "CapEff:\t0\nCpus_allowed_list:\t0-2",
        ),
        (
            "proc/self/limits",
            "Max locked memory  unlimited  unlimited",
            "Max locked memory  65536  65536",
        ),
        (
            "proc/interrupts",
            " 24:  5  0  PCI-MSI eth0\nLOC: 9 9",
            " 24:  5  0  PCI-MSI eth0\n 25: 0 0 idle\nLOC: 9 9",
        ),
        ("proc/irq/24/smp_affinity_list", "0-1", "0-3"),
        ("proc/irq/25/smp_affinity_list", "0-3", "0-3"),
        (
            "proc/meminfo",
            "HugePages_Free: 1024\nHugepagesize: 2048 kB",
            "HugePages_Free: 0\nHugepagesize: 2048 kB",
        ),
        ("proc/mounts", "none /dev/hugepages hugetlbfs rw 0 0", ""),
        (
            "proc/sys/kernel/osrelease",
            "6.1.0-18-amd64",
            "6.1.0-18-amd64",
        ),
        ("proc/sys/kernel/io_uring_disabled", "0", "2"),
        ("proc/sys/vm/max_map_count", "65530", "10000"),
        ("sys/devices/system/cpu/online", "0-3", "0-3"),
        ("sys/devices/system/cpu/isolated", "2-3", ""),
        (
            &format!("{CPUFREQ}/scaling_governor"),
            "performance",
            "powersave",
        ),
        ("sys/devices/system/node/node0/cpulist", "0-3", "0-2"),
        ("sys/devices/system/node/node1/cpulist", "", "3"),
        (&format!("{DISK}/class"), "0x010802", "0x010802"),
        (&format!("{PORT}/state"), "4: ACTIVE", "4: ACTIVE"),
        (
            &format!("{PORT}/gids/0"),
            "fe80:0000:0000:0000:0000:0000:0000:0001",
            "fe80:0000:0000:0000:0000:0000:0000:0001",
        ),
        (&format!("{PORT}/gid_attrs/types/0"), "RoCE v2", "RoCE v2"),
        (
            &format!("{PORT}/gids/3"),
            "0000:0000:0000:0000:0000:ffff:c000:0201",
            "0000:0000:0000:0000:0000:0000:0000:0000",
        ),
        (&format!("{PORT}/gid_attrs/types/3"), "RoCE v2", ""),
    ];
    for (file, tuned, neglected) in files {
        let path = place.path(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(
            path,
            format!("{}\n", if is_tuned { tuned } else { neglected }),
        )
        .unwrap();
    }
    if is_tuned {
        place.run(
            "mkdir -p sys/class/misc/ublk-control; echo 10:120 >sys/class/misc/ublk-control/dev",
        );
    }
    let driver = if is_tuned {
        "../uio_pci_generic"
    } else {
        "../nvme"
    };
    std::os::unix::fs::symlink(driver, place.path(DISK).join("driver")).unwrap();
}

#[test]
fn a_tuned_host_has_no_findings() {
    let place = ServeSandbox::new();
    host(&place, true);
    let report = place.run("\"$RMI\" doctor --root . --cores 2-3 --json");
    assert_mentions(&report, &["GID 3 is 192.0.2.1", "uio_pci_generic"]);
    for check in serde_json::from_str::<Value>(&report).unwrap()["checks"]
        .as_array()
        .unwrap()
    {
        assert!(
            check["level"] == "ok" || check["check"] == "features",
            "{check}"
        );
    }
}

#[test]
fn a_neglected_host_gets_a_fix_for_each_finding_and_is_left_alone() {
    let place = ServeSandbox::new();
    host(&place, false);
    let contents = || place.run("find . -type f | sort | xargs tail");
    let (before, output) = (
        contents(),
        place.try_run("\"$RMI\" doctor --root . --cores 2-3"),
    );
    assert_eq!((output.status.code(), contents()), (Some(1), before));
    assert_mentions(
        &String::from_utf8(output.stdout).unwrap(),
        &[
            "may not use CPU 3",
            "isolcpus=2-3",
            "1 device interrupt(s) go to the reactors' CPUs: 24",
            "echo 0-1 >/proc/irq/N/smp_affinity_list",
            "cpupower -c 2 frequency-set -g performance",
            "node0 has 2, node1 has 3",
            "vm.nr_hugepages=1024",
            "ulimit -l unlimited",
            "sysctl -w vm.max_map_count",
            "kernel.io_uring_disabled=0",
            "modprobe ublk_drv",
            "0000:01:00.0 (nvme)",
            "mlx5_0 port 1: it has no routable",
        ],
    );
}

#[test]
fn this_host_is_checked_and_a_folder_that_is_none_is_refused() {
    let place = ServeSandbox::new();
    assert_mentions(
        &place.run("\"$RMI\" doctor"),
        &["allowed CPUs", "io_uring", "features"],
    );
    assert_eq!(
        place.try_run("\"$RMI\" doctor --root .").status.code(),
        Some(2)
    );
}
