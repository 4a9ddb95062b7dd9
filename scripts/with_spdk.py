"""Blocking threads against bdevperf, a Rust bdev against a C one, and the hosted target against nvmf_tgt."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from rounds import RMI, RUST_PEERS, free_port, in_turns, report, value_of, wait_until
from storage import running

SECONDS = 2
NQN = "nqn.2016-06.io.spdk:bench"
NO_HUGE = ["--no-huge", "-s", "1024"]


def program(name):
    found = shutil.which(name)
    if not found:
        sys.exit(f"scripts/compare: {name} is not on the PATH; SPDK builds it in build/bin or build/examples")
    return found


def output_of(cpu, *command):
    pin = lambda: os.sched_setaffinity(0, [cpu])  # noqa: E731
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True, timeout=120, preexec_fn=pin).stdout


def configuration(path, **subsystems):
    calls = lambda pairs: [{"method": method, "params": params} for method, params in pairs]  # noqa: E731
    path.write_text(json.dumps({"subsystems": [{"subsystem": name, "config": calls(it)} for name, it in subsystems.items()]}))
    return path


def disk(kind):
    return [(f"bdev_{kind}_create", {"name": "disk", "num_blocks": 16384, "block_size": 4096})]


def bdev_reads(rounds, cpu, folder):
    load = ["-q", 32, "-o", 4096, "-w", "randread", "-t", SECONDS]
    for kind in ["malloc", "null"]:
        config = configuration(folder / "bdev.json", bdev=disk(kind))

        def ours():
            return 1e9 / json.loads(output_of(cpu, RMI, "bench", "io", "--bdev", "disk", "-c", config, "--json", *load))["iops"]

        def theirs():
            text = output_of(cpu, program("bdevperf"), "-c", config, "-r", folder / "rpc", "-m", f"[{cpu}]", "-u", *NO_HUGE, *load)
            return 1e9 / float(re.search(r"Total\s*:\s*([\d.]+)", text)[1])

        figures = in_turns(rounds, {"rmi": ours, "bdevperf": theirs})
        report(f"Reads of a {kind} bdev, depth 32, 1 core", "ns", figures, ("rmi", "bdevperf"))


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def nvme_tcp(cpus, folder, *target):
    port = free_port()
    address = {"trtype": "TCP", "adrfam": "IPv4", "traddr": "127.0.0.1", "trsvcid": str(port)}
    nvmf = [
        ("nvmf_create_transport", {"trtype": "TCP"}),
        ("nvmf_create_subsystem", {"nqn": NQN, "allow_any_host": True}),
        ("nvmf_subsystem_add_ns", {"nqn": NQN, "namespace": {"bdev_name": "disk"}}),
        ("nvmf_subsystem_add_listener", {"nqn": NQN, "listen_address": address}),
    ]
    config = configuration(folder / "nvmf.json", bdev=disk("malloc"), nvmf=nvmf)
    command = [*target, "-c", config, "-r", folder / "rpc", "-m", f"[{cpus[0]}]", "-u", *NO_HUGE]
    with running(cpus, command):
        wait_until(target[0], lambda: is_open(port))
        where = " ".join(f"{key}:{value}" for key, value in (address | {"subnqn": NQN}).items())
        load = ["-q", 32, "-o", 4096, "-w", "randread", "-t", SECONDS, "-c", hex(1 << cpus[1])]
        text = output_of(cpus[1], program("spdk_nvme_perf"), "-r", where, *NO_HUGE, *load)
        return 1e9 / float(re.search(r"Total\s*:\s*([\d.]+)", text)[1])


def spdk(rounds, cpus):
    with tempfile.TemporaryDirectory() as folder:
        folder = Path(folder)
        bdev_reads(rounds, cpus[0], folder)
        contestants = {kind: value_of(cpus[:1], RUST_PEERS, "passthrough", kind, SECONDS) for kind in ["Rust", "C"]}
        report("A pass-through bdev over malloc, depth 32, 1 core", "ns", in_turns(rounds, contestants), ("Rust", "C"))
        targets = {"rmi": [RMI, "target"], "nvmf_tgt": [program("nvmf_tgt")], "nvmf_tgt again": [program("nvmf_tgt")]}
        figures = in_turns(rounds, {name: lambda it=it: nvme_tcp(cpus, folder, *it) for name, it in targets.items()})
        report("NVMe/TCP reads, depth 32, 1 core", "ns", figures, ("rmi", "nvmf_tgt"), ("nvmf_tgt again", "nvmf_tgt"))
    return []
