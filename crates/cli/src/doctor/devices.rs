//! The checks of the ways to disks and networks.

use super::host::Host;
use super::{Finding, Level, ok};

const PCI: &str = "sys/bus/pci/devices";
const NVME_CLASS: &str = "0x010802";

pub(super) fn io_uring(host: &Host) -> Finding {
    let slower = "so files use helper threads, which is slower";
    let setting = host
        .read("proc/sys/kernel/io_uring_disabled")
        .filter(|it| it != "0");
    let refusal = host.is_this_one().then(|| io_uring::IoUring::new(1).err());
    match (refusal, setting) {
        (Some(None), _) => ok("it works"),
        (_, Some(setting)) => Level::Warning.finding(format!("kernel.io_uring_disabled is {setting}, {slower}"), "sysctl -w kernel.io_uring_disabled=0"),
        (Some(Some(error)), None) => Level::Warning.finding(
            format!("it is refused ({error}), {slower}"),
            "allow io_uring_setup, io_uring_enter and io_uring_register in the container's seccomp profile",
        ),
        (None, None) => ok("it is not turned off"),
    }
}

pub(super) fn ublk(host: &Host) -> Finding {
    let unusable = "`rmi serve --ublk` cannot run";
    if host.read("sys/class/misc/ublk-control/dev").is_none() {
        let found = format!("the driver is not loaded, so {unusable}");
        return Level::Note.finding(found, "modprobe ublk_drv, on Linux 6.4 or later");
    }
    match host.is_this_one().then(rmi::ublk::abandoned) {
        None => ok("the driver is loaded"),
        Some(Err(error)) => Level::Note.finding(
            format!("the driver is loaded, but {unusable}"),
            error.to_string(),
        ),
        Some(Ok(disks)) if disks.is_empty() => ok("it works"),
        Some(Ok(disks)) => Level::Warning.finding(
            format!(
                "the server of {} has died, and its users wait",
                disks[0].display()
            ),
            "start that server again, or see `rmi ublk --help`",
        ),
    }
}

pub(super) fn binding(host: &Host) -> Finding {
    let is_nvme = |address: &String| {
        host.read(&format!("{PCI}/{address}/class")).as_deref() == Some(NVME_CLASS)
    };
    let (mut ours, mut others, mut needs_iommu) = (Vec::new(), Vec::new(), false);
    for address in host.entries(PCI).into_iter().filter(is_nvme) {
        let driver = host.link(&format!("{PCI}/{address}/driver"));
        let line = format!("{address} ({})", driver.as_deref().unwrap_or("no driver"));
        needs_iommu |= driver.as_deref() == Some("vfio-pci")
            && host.link(&format!("{PCI}/{address}/iommu_group")).is_none();
        match driver.as_deref() {
            Some("vfio-pci" | "uio_pci_generic" | "igb_uio") => ours.push(line),
            _ => others.push(line),
        }
    }
    match () {
        () if needs_iommu => Level::Warning.finding(
            format!("bound without an IOMMU group: {}", ours.join(", ")),
            "boot with intel_iommu=on or amd_iommu=on, or bind to uio_pci_generic",
        ),
        () if !ours.is_empty() => ok(format!("bound for SPDK: {}", ours.join(", "))),
        () if others.is_empty() => ok("there is no NVMe controller"),
        () => Level::Note.finding(
            format!("none is bound to VFIO or UIO: {}", others.join(", ")),
            "to give one to SPDK, which takes it from the kernel: PCI_ALLOWED=ADDRESS scripts/setup.sh, in SPDK's tree",
        ),
    }
}

/// The GID that reaches beyond the link: any on InfiniBand, and else a RoCE v2 one with an address.
fn routable_gid(host: &Host, port: &str) -> Option<String> {
    let is_infiniband = host.read(&format!("{port}/link_layer")).as_deref() == Some("InfiniBand");
    host.entries(&format!("{port}/gids"))
        .into_iter()
        .find_map(|index| {
            let gid: std::net::Ipv6Addr =
                host.read(&format!("{port}/gids/{index}"))?.parse().ok()?;
            let is_v2 = host
                .read(&format!("{port}/gid_attrs/types/{index}"))
                .as_deref()
                == Some("RoCE v2");
            let is_fit =
                !gid.is_unspecified() && (is_infiniband || is_v2 && !gid.is_unicast_link_local());
            is_fit.then(|| format!("GID {index} is {}", gid.to_canonical()))
        })
}

pub(super) fn rdma(host: &Host) -> Finding {
    let (mut lines, mut fix) = (Vec::new(), None);
    let mut has_a_fit_port = false;
    for device in host.entries("sys/class/infiniband") {
        for number in host.entries(&format!("sys/class/infiniband/{device}/ports")) {
            let port = format!("sys/class/infiniband/{device}/ports/{number}");
            let is_active = host
                .read(&format!("{port}/state"))
                .is_some_and(|it| it.ends_with("ACTIVE"));
            let state = match routable_gid(host, &port) {
                _ if !is_active => Err((
                    "it is down",
                    "connect the port, and `ip link set INTERFACE up`",
                )),
                None => Err((
                    "it has no routable RoCE v2 GID",
                    "give its interface an address: `ip address add ADDRESS dev INTERFACE`",
                )),
                Some(gid) => Ok(gid),
            };
            has_a_fit_port |= state.is_ok();
            fix = fix.or(state.as_ref().err().map(|it| it.1));
            lines.push(format!(
                "{device} port {number}: {}",
                state.unwrap_or_else(|it| it.0.to_owned())
            ));
        }
    }
    match fix {
        _ if lines.is_empty() => Level::Note.finding(
            "there is no RDMA device, so nodes can use only the tcp transport",
            "load the adapter's driver; or, to try verbs, `rdma link add rxe0 type rxe netdev INTERFACE`",
        ),
        Some(fix) => Level::warning_if(!has_a_fit_port).finding(lines.join("; "), fix),
        None => ok(lines.join("; ")),
    }
}
