"""The mirror against an unmirrored `rmi serve`, and the gateway against fio's rbd engine."""

import json
import os
import re
import resource
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rounds import BUILT, RMI, ROOT, free_port, in_turns, need, report, succeeds, wait_until
from storage import SIZE, filled, running, timed_fio
from with_spdk import NO_HUGE, program

MIRROR, GATEWAY = BUILT / "mirror", BUILT / "gateway"
HOST = "nqn.2016-06.io.spdk:host"
SECONDS = 4


def mirror(rounds, cpus):
    need("fio", "fio", "--version")
    need("libnbd-bin", "nbdinfo", "--version")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        sockets = {name: folder / f"{name}.nbd" for name in ["unmirrored", "owner", "follower"]}
        plain, *nodes = sockets
        subprocess.run(["truncate", "--size", SIZE, folder / plain], check=True)
        commands = {plain: [RMI, "serve", "--file", folder / plain]}
        addresses = [f"127.0.0.1:{free_port()}" for _ in nodes]
        for name, listen, peer in zip(nodes, addresses, reversed(addresses)):
            role = ["--owner"] * (name == "owner")
            subprocess.check_output([MIRROR, "create", folder / name, "--name=vol", f"--size={SIZE}", *role])
            commands[name] = [MIRROR, "serve", folder / name, "--listen", listen, "--peer", peer, "--transport=tcp"]
        # Each server has one core. The nodes have different ones, as they would on two machines.
        for name, command in commands.items():
            stack.enter_context(running([cpus[name == "follower"]], command + ["--nbd", f"unix:{sockets[name]}"]))
        status = [MIRROR, "status", folder / "owner"]
        wait_until("the mirror", lambda: re.search(rb"peer: *follower", subprocess.run(status, capture_output=True).stdout))
        targets = {name: filled(cpus, socket) for name, socket in sockets.items()}
        for pattern, size, depth in [(p, s, d) for p in ["randread", "randwrite"] for s, d in [("4k", 1), ("4k", 32), ("64k", 32)]]:
            load = [f"--rw={pattern}", f"--bs={size}", f"--iodepth={depth}"]
            figures = in_turns(rounds, {name: timed_fio(cpus, *target, *load) for name, target in targets.items()})
            report(f"Mirror, {pattern} of {size} at depth {depth}", "µs", figures, *[(node, plain) for node in nodes])
    return []


@contextmanager
def cluster(folder):
    """Runs Ceph, and gives the path of its configuration."""
    command = [ROOT / "scripts/ceph", folder / "ceph", str(free_port())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as ceph:
        yield ceph.stdout.readline().strip() or sys.exit("scripts/compare: Ceph did not start")


def switches_of(pid):
    statuses = "".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/status"))
    return sum(map(int, re.findall(r"ctxt_switches:\s*(\d+)", statuses)))


def switches_of_children():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_nvcsw + usage.ru_nivcsw


def output_of(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True, timeout=300).stdout


def by_rbd(conf):
    """Returns the microseconds and the context switches for each read."""
    before = switches_of_children()
    job = ["--name=job", "--ioengine=rbd", "--pool=rbd", "--rbdname=vol", "--rw=randread", "--bs=16k", "--iodepth=128"]
    job += ["--offset=1M", "--time_based", f"--runtime={SECONDS}", "--norandommap", "--gtod_reduce=1", "--output-format=json"]
    text = output_of("env", f"CEPH_CONF={conf}", "CEPH_ARGS=--rbd-cache=false", "fio", *job)
    reads = json.loads(text[text.index("{") :])["jobs"][0]["read"]
    return 1e6 / reads["iops"], (switches_of_children() - before) / reads["total_ios"]


def by_gateway(conf, folder, cpus, *options, load=("-w", "randread", "-o", 16384, "-q", 128)):
    """The same through a gateway, which runs only meanwhile. The switches are the gateway's own."""
    port, rpc = free_port(), ["-r", folder / "rpc"]
    serve = [GATEWAY, *rpc, "serve", "--ceph-conf", conf, "--listen", f"127.0.0.1:{port}", "--", "-u", "--no-huge", "--cores", cpus[0]]
    with running(cpus, serve + ["--nap"]) as server:
        wait_until("the gateway", lambda: succeeds(GATEWAY, *rpc, "list"))
        output_of(GATEWAY, *rpc, "add", "vol", "--image=rbd/vol", "--key-file", folder / "key", "--host", HOST, *options)
        where = f"trtype:TCP adrfam:IPv4 traddr:127.0.0.1 trsvcid:{port} subnqn:nqn.2016-06.io.spdk:vol hostnqn:{HOST}"
        before = switches_of(server.pid)
        text = output_of(program("spdk_nvme_perf"), "-r", where, *NO_HUGE, *load, "-t", SECONDS, "-c", hex(1 << cpus[1]))
        iops = float(re.search(r"Total\s*:\s*([\d.]+)", text)[1])
        return 1e6 / iops, (switches_of(server.pid) - before) / (iops * SECONDS)


def gateway(rounds, cpus):
    for package, name in [("fio", "fio"), ("ceph-mon", "ceph-mon"), ("ceph-osd", "ceph-osd"), ("ceph-common", "rbd")]:
        need(package, name, "--version")
    with tempfile.TemporaryDirectory() as folder, cluster(folder := Path(folder)) as conf:
        (folder / "key").touch(0o600)
        (folder / "key").write_text(os.urandom(32).hex())
        output_of("rbd", "-c", conf, "create", "--size=65M", "rbd/vol")
        by_gateway(conf, folder, cpus, "--format", load=("-w", "write", "-o", 1 << 17, "-q", 16))
        runs = in_turns(rounds, {"gateway": lambda: by_gateway(conf, folder, cpus), "fio rbd": lambda: by_rbd(conf)})
    for index, (title, unit) in enumerate([("Reads of 16 KiB at depth 128", "µs"), ("Context switches for each", "")]):
        report(title, unit, {name: [run[index] for run in it] for name, it in runs.items()}, tuple(runs))
    return []
