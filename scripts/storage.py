"""NBD against nbdkit and qemu-nbd, and file reads against fio's io_uring engine."""

import json
import os
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

from rounds import BUILT, RMI, RUST_PEERS, in_turns, need, report, succeeds, value_of, wait_until

SIZE = "256M"
SECONDS = 1
# Connections, and requests in flight on each.
LOADS = [(1, 1), (1, 32), (4, 16)]


def fio(cpus, *options):
    """Runs 4 KiB requests, and returns the microseconds for each."""
    with tempfile.NamedTemporaryFile() as output:
        common = ["--name=job", "--bs=4k", f"--size={SIZE}", "--group_reporting", "--output-format=json"]
        command = ["fio", *common, f"--output={output.name}", *options]
        subprocess.run(command, check=True, timeout=600, preexec_fn=lambda: os.sched_setaffinity(0, cpus))
        text = Path(output.name).read_text()
    job = json.loads(text[text.index("{") :])["jobs"][0]
    return 1e6 / (job["read"]["iops"] + job["write"]["iops"])


def timed_fio(cpus, *options):
    # Without the bookkeeping that rmi's side does not do either.
    lean = ["--norandommap", "--gtod_reduce=1", "--invalidate=0"]
    return lambda: fio(cpus, "--time_based", f"--runtime={SECONDS}", *lean, *options)


def report_against_fastest(title, figures):
    fastest = min([name for name in figures if name != "rmi"], key=lambda name: median(figures[name]))
    report(title, "µs", figures, ("rmi", fastest))


@contextmanager
def running(cpus, command):
    pin = lambda: os.sched_setaffinity(0, cpus)  # noqa: E731
    server = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, preexec_fn=pin)
    try:
        yield server
    finally:
        server.terminate()
        server.wait()


def filled(cpus, socket):
    """Waits for an NBD server, fills its disk, and returns the options that point fio at it."""
    uri = f"nbd+unix:///?socket={socket}"
    wait_until(f"the server at {socket}", lambda: succeeds("nbdinfo", "--size", uri))
    target = ["--ioengine=nbd", f"--uri={uri}"]
    fio(cpus, *target, "--rw=write", "--iodepth=32", "--end_fsync=1")
    return target


def servers(sockets, images, is_memory):
    """Gives each server's name, socket and command. qemu-nbd's memory is a file in tmpfs."""
    for name in ["rmi", "nbdkit", "qemu-nbd", "qemu-nbd, io_uring"]:
        socket, image = Path(sockets, name.replace(", ", "-")), Path(images, name.replace(", ", "-"))
        subprocess.run(["truncate", "--size", SIZE, image], check=True)
        kind, disk = ("memory", SIZE) if is_memory else ("file", image)
        qemu = ["qemu-nbd", "--persistent", "--shared=8", "--format=raw", f"--socket={socket}", image]
        commands = {
            "rmi": [RMI, "serve", f"--{kind}", disk, "--nbd", f"unix:{socket}"],
            "nbdkit": ["nbdkit", "--foreground", "--unix", socket, kind, disk],
            "qemu-nbd": qemu,
        }
        yield name, socket, commands.get(name, qemu + ["--aio=io_uring"])


def nbd(rounds, cpus):
    for package, program in [("fio", "fio"), ("nbdkit", "nbdkit"), ("qemu-utils", "qemu-nbd"), ("libnbd-bin", "nbdinfo")]:
        need(package, program, "--version")
    for backing, folder in [("memory", "/dev/shm"), ("a cached file", BUILT)]:
        with ExitStack() as stack:
            sockets, images = (stack.enter_context(tempfile.TemporaryDirectory(dir=it)) for it in [None, folder])
            targets = {}
            for name, socket, command in servers(sockets, images, backing == "memory"):
                stack.enter_context(running(cpus, command))
                targets[name] = filled(cpus, socket)
            for pattern in ["randread", "randwrite"]:
                for connections, depth in LOADS:
                    load = [f"--rw={pattern}", f"--numjobs={connections}", f"--iodepth={depth}"]
                    contestants = {name: timed_fio(cpus, *target, *load) for name, target in targets.items()}
                    title = f"NBD {pattern} on {backing}, {connections} connection(s) at depth {depth}"
                    report_against_fastest(title, in_turns(rounds, contestants))
    return []


def files(rounds, cpus):
    need("fio", "fio", "--version")
    with tempfile.TemporaryDirectory(dir=BUILT) as folder:
        path = Path(folder, "data")
        fio(cpus, f"--filename={path}", "--rw=write", "--end_fsync=1")
        for mode, depth in [("cached", 1), ("cached", 32), ("direct", 1), ("direct", 32)]:
            job = ["--ioengine=io_uring", f"--filename={path}", "--rw=randread", f"--iodepth={depth}"]
            job += [f"--direct={int(mode == 'direct')}"]
            tuning = [f"--iodepth_batch_submit={depth}", f"--iodepth_batch_complete_max={depth}"]
            tuning += ["--registerfiles", "--fixedbufs"]
            ours = value_of(cpus[:1], RUST_PEERS, "rmi", "read", path, mode, depth, SECONDS)
            contestants = {
                "rmi": lambda: ours() / 1000,
                "fio": timed_fio(cpus[:1], *job),
                "fio, tuned": timed_fio(cpus[:1], *job, *tuning),
            }
            report_against_fastest(f"File reads, {mode}, depth {depth}, 1 core", in_turns(rounds, contestants))
    return []
