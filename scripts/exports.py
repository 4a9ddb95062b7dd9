"""vhost-user against qemu-storage-daemon and SPDK, and ublk against NBD in the guest."""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from rounds import BUILT, RMI, ROOT, in_turns, need, report, result_of, succeeds, wait_until
from storage import SECONDS, SIZE, fio, report_against_fastest, running, timed_fio
from with_spdk import configuration, program

Command = Sequence[object]
LOADS = [(pattern, depth) for pattern in ["randread", "randwrite"] for depth in [1, 32]]


def vhost_round(cpus: list[int], socket: Path, server: Command, pattern: str, depth: int) -> float:
    """Each round starts its own server, since SPDK's would spin through the others' turns."""
    socket.unlink(missing_ok=True)
    client = [BUILT / "rmi-vhost-client", socket]
    with running(cpus[:1], server) as process, ExitStack() as stack:
        # spdk_tgt can hang in a shutdown that meets a client's disconnection.
        stack.callback(process.kill)
        wait_until(f"{server[0]}", socket.exists)
        result_of(cpus[1:], *client, "fill", 32, 0)
        return float(result_of(cpus[1:], *client, pattern, depth, SECONDS)["value"])


def compare_vhost(backing: str, rounds: int, cpus: list[int], socket: Path, servers: dict[str, Command]) -> None:
    for pattern, depth in LOADS:
        contestants = {
            name: functools.partial(vhost_round, cpus, socket, server, pattern, depth)
            for name, server in servers.items()
        }
        report_against_fastest(f"vhost-user {pattern} on {backing}, depth {depth}", in_turns(rounds, contestants))


def vhost(rounds: int, cpus: list[int]) -> list[object]:
    need("qemu-system-common", "qemu-storage-daemon", "--version")
    with tempfile.TemporaryDirectory() as sockets, tempfile.TemporaryDirectory(dir=BUILT) as images:
        socket, image = Path(sockets, "socket"), Path(images, "disk")
        fio(cpus, f"--filename={image}", "--rw=write", "--end_fsync=1")
        export = f"type=vhost-user-blk,id=out,node-name=disk,writable=on,addr.type=unix,addr.path={socket}"
        servers: dict[str, Command] = {"rmi": [RMI, "serve", "--file", image, "--vhost-user", socket]}
        for aio in ["threads", "io_uring"]:
            disk = f"driver=file,node-name=disk,filename={image},aio={aio}"
            servers[f"QEMU, {aio}"] = ["qemu-storage-daemon", "--blockdev", disk, "--export", export]
        compare_vhost("a cached file", rounds, cpus, socket, servers)
    return []


def vhost_spdk(rounds: int, cpus: list[int]) -> list[object]:
    with tempfile.TemporaryDirectory() as folder:
        socket = Path(folder, "socket")
        config = configuration(
            Path(folder, "vhost.json"),
            bdev=[("bdev_malloc_create", {"name": "disk", "num_blocks": 65536, "block_size": 4096})],
            vhost_blk=[("vhost_create_blk_controller", {"ctrlr": socket.name, "dev_name": "disk"})],
        )
        spdk = [program("spdk_tgt"), "-c", config, "-r", Path(folder, "rpc"), "-m", f"[{cpus[0]}]", "-S", folder]
        spdk += ["--no-pci", "--no-huge", "--mem-size", 1536]
        ours = [RMI, "serve", "--memory", SIZE, "--block-size", 4096, "--vhost-user", socket]
        compare_vhost("memory", rounds, cpus, socket, {"rmi": ours, "SPDK": spdk})
    return []


def ublk(rounds: int, _: list[int]) -> list[object]:
    need("fio", "fio", "--version")
    command = [ROOT / "scripts/guest", "--time", "3000", sys.executable, "-B", __file__, str(rounds)]
    subprocess.run([str(word) for word in command], check=True)
    return []


def ublk_in_the_guest(rounds: int) -> None:
    cpus, socket = sorted(os.sched_getaffinity(0)), Path(tempfile.gettempdir(), "socket")
    disks = {"ublk": "/dev/ublkb0", "NBD": "/dev/nbd0"}
    subprocess.run(["modprobe", "--all", "ublk_drv", "nbd"], check=True)
    with ExitStack() as stack:
        stack.enter_context(running(cpus, [RMI, "serve", "--memory", SIZE, "--ublk", "--nbd", f"unix:{socket}"]))
        wait_until("rmi serve", Path(disks["ublk"]).exists)
        connections = ["-connections", str(len(cpus))]
        subprocess.run(["nbd-client", "-unix", str(socket), disks["NBD"], *connections], check=True, capture_output=True)
        stack.callback(succeeds, "nbd-client", "-d", disks["NBD"])
        direct = ["--ioengine=io_uring", "--direct=1", "--eta=never"]
        fio(cpus, f"--filename={disks['ublk']}", *direct, "--rw=write", "--bs=256k")
        for pattern, depth in LOADS:
            load = [*direct, f"--rw={pattern}", f"--iodepth={depth}"]
            contestants = {name: timed_fio(cpus, f"--filename={disk}", *load) for name, disk in disks.items()}
            report(f"Emulated: {pattern}, depth {depth}", "µs", in_turns(rounds, contestants), ("ublk", "NBD"))


if __name__ == "__main__":
    ublk_in_the_guest(int(sys.argv[1]))
