"""The array: its speed against Ceph's, its space, and its memory and restarts at two sizes."""

import json
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import bluestore
from rounds import BUILT, ROOT, free_port, in_turns, need, report, succeeds, wait_until
from storage import fio, running

ARRAY = BUILT / "array"
MIB = 1 << 20
SECONDS = 2
# Each block is new, and random.
UNIQUE = ["--refill_buffers", "--randrepeat=0"]


class Pool:
    """Three nodes on loopback, of which 0 and 1 export the volume `one`."""

    def __init__(self, folder: Path, cpus: list[int], options: list[str]) -> None:
        self.folder, self.cpus, self.options = folder, cpus, options
        self.addresses = [f"127.0.0.1:{free_port()}" for _ in range(3)]
        self.stacks = [ExitStack() for _ in range(3)]
        self.pids = [0, 0, 0]

    def start(self, node: int) -> None:
        exports = [f"--export=one --nbd unix:{self.folder}/{node}.nbd"] * (node < 2)
        command = [ARRAY, "serve", self.folder / f"{node}.img", "--transport=tcp", "--nodes", ",".join(self.addresses)]
        # A runtime pins its threads and starts work on its first core, so three with the same cores would crowd that one.
        cpus = self.cpus[:1] if node == 0 else self.cpus[-1:]
        self.pids[node] = self.stacks[node].enter_context(running(cpus, command + exports + self.options)).pid

    def stop(self, node: int) -> None:
        self.stacks[node].close()

    def ask(self, *command: object) -> Any:
        arguments = [str(it) for it in [ARRAY, *command, "--node", self.addresses[0], "--transport=tcp", "--json"]]
        return json.loads(subprocess.run(arguments, capture_output=True, check=False, timeout=600).stdout or "{}")

    def uri(self, node: int) -> str:
        uri = f"nbd+unix:///?socket={self.folder}/{node}.nbd"
        wait_until("the export", lambda: succeeds("nbdinfo", "--size", uri))
        return uri

    def target(self, node: int) -> list[str]:
        return ["--ioengine=nbd", f"--uri={self.uri(node)}"]

    def wait_until_healthy(self) -> None:
        wait_until("the pool", lambda: self.ask("status").get("health") == "healthy")

    def settled_space(self) -> dict[str, int]:
        before, space = None, self.ask("status")["space"]
        while space != before:
            time.sleep(3)
            before, space = space, self.ask("status")["space"]
        return dict(space)


@contextmanager
def pool_of(cpus: list[int], disk_bytes: int, volume_bytes: int, *options: str) -> Iterator[Pool]:
    with tempfile.TemporaryDirectory(dir=BUILT) as folder, ExitStack() as stack:
        pool = Pool(Path(folder), cpus, list(options))
        for node in range(3):
            role = ["--pool=bench", f"--number={node}", "--of=3", f"--size={disk_bytes}"]
            subprocess.run([ARRAY, "format", pool.folder / f"{node}.img", *role], check=True, capture_output=True)
            pool.start(node)
            stack.callback(pool.stop, node)
        pool.wait_until_healthy()
        pool.ask("create", "one", "--size", volume_bytes)
        yield pool


def fill(cpus: list[int], target: list[str], size: int) -> None:
    fio(cpus, *target, *UNIQUE, f"--size={size}", "--rw=write", "--bs=1M", "--iodepth=4")


def timed(cpus: list[int], target: list[str], size: int, pattern: str, depth: int) -> float:
    load = [f"--size={size}", f"--rw={pattern}", f"--iodepth={depth}", "--norandommap", "--time_based", f"--runtime={SECONDS}"]
    return float(fio(cpus, *target, *UNIQUE, *load))


def array(rounds: int, cpus: list[int]) -> list[object]:
    need("fio", "fio", "--version")
    size, disk_bytes = 512 * MIB, 1024 * MIB
    with pool_of(cpus, disk_bytes, size) as pool, bluestore.image(pool.folder / "ceph", cpus, 4 * disk_bytes, "512M") as ceph:
        targets = {"array": pool.target(0), "array, other node": pool.target(1), "Ceph": ceph}
        # The array then cleans while it is measured.
        for target in [*[targets["array"]] * 4, ceph]:
            fill(cpus, target, size)
        for pattern, depth in [("randwrite", 32), ("randwrite", 1), ("randread", 32), ("randread", 1)]:
            loads = {name: partial(timed, cpus, target, size, pattern, depth) for name, target in targets.items()}
            report(f"{pattern} of 4 KiB at depth {depth}", "µs", in_turns(rounds, loads), ("array", "Ceph"), ("array, other node", "Ceph"))

        def degraded() -> float:
            pool.stop(2)
            result = timed(cpus, targets["array"], size, "randread", 32)
            pool.start(2)
            pool.wait_until_healthy()
            return result

        pool.settled_space()
        reads: dict[str, Callable[[], float]] = {"degraded": degraded, "healthy": partial(timed, cpus, targets["array"], size, "randread", 32)}
        report("randread of 4 KiB at depth 32, without one node", "µs", in_turns(rounds, reads), ("degraded", "healthy"))
    return []


def array_space(_: int, cpus: list[int]) -> list[object]:
    size = 256 * MIB
    with pool_of(cpus, 256 * MIB, size) as pool:
        fill(cpus, pool.target(0), size)
        before = pool.ask("status")["space"]
        fio(cpus, *pool.target(0), *UNIQUE, f"--size={size}", f"--io_size={5 * size}", "--norandommap", "--rw=randwrite", "--iodepth=32")
        after = pool.settled_space()
        print("\nA volume of 256 MiB on three disks of 256 MiB")
        print(f"  written to the disks for each byte, filling it: {before['disk_writes'] / before['client_writes']:.2f}")
        print(f"  the same, overwriting it five times at random: {(after['disk_writes'] - before['disk_writes']) / (5 * size):.2f}")
        print(f"  space after that, against the live data and its parity: {after['raw_used'] / (1.5 * after['compressed']):.2f}x")
    savings(cpus)
    for times in [1, 10]:
        memory_and_restart(cpus, times * 400 * MIB)
    return []


def savings(cpus: list[int]) -> None:
    """Two ext4 images of the same programs, of which the second also has this project's source."""
    with pool_of(cpus, 1024 * MIB, 4096 * MIB) as pool:
        files = pool.folder / "files"
        subprocess.run(["mkdir", files], check=True)
        for number, sources in enumerate([[Path("/usr/sbin"), Path("/usr/include")], [ROOT / "crates", ROOT / "docs"]]):
            subprocess.run(["cp", "-a", *sources, files], check=True)
            subprocess.run(["/sbin/mkfs.ext4", "-q", "-d", files, pool.folder / f"{number}.ext4", "2G"], check=True, capture_output=True)
        both = pool.folder / "both"
        subprocess.run(f"cat 0.ext4 1.ext4 | cp --sparse=always /dev/stdin {both.name}", shell=True, check=True, cwd=pool.folder)
        subprocess.run(["qemu-img", "convert", "-n", "-f", "raw", "-O", "raw", both, pool.uri(0)], check=True)
        space = pool.settled_space()
        print(f"\nTwo similar ext4 images, with {space['logical'] / MIB:.0f} MiB that are not zeroes")
        print(f"  deduplication {space['logical'] / space['unique']:.2f}x, compression {space['unique'] / space['compressed']:.2f}x")


def figure_of(pid: int, file: str, name: str) -> int:
    found = re.search(rf"{name}:\s*(\d+)", Path(f"/proc/{pid}/{file}").read_text())
    assert found
    return int(found[1])


def memory_and_restart(cpus: list[int], size: int) -> None:
    with pool_of(cpus, size, size, "--memory=16M") as pool:
        fill(cpus, pool.target(0), size)
        timed(cpus, pool.target(0), size, "randrw", 32)
        peak = figure_of(pool.pids[0], "status", "VmHWM") / 1024
        for node in range(3):
            pool.stop(node)
        began = time.monotonic()
        for node in [2, 1, 0]:
            pool.start(node)
        pool.uri(0)
        took = time.monotonic() - began
        pool.wait_until_healthy()
        figures = [pool_io for pid in pool.pids for reactor in top(pid)["reactors"] for pool_io in reactor["io"]]
        read = sum(it["read_bytes"] for it in figures if it["kind"] == "file") / MIB
        print(f"\n{size // MIB} MiB of data, with --memory 16M")
        print(f"  the owner's peak memory {peak:.0f} MiB; a restart takes {took:.1f} s, and reads {read:.0f} MiB of the disks")


def top(pid: int) -> Any:
    return json.loads(subprocess.check_output([BUILT / "rmi", "top", str(pid), "--json"]))
