"""What the metrics and the dumps' descriptions of requests cost, against a build without them."""

import json
import os
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from rounds import BUILT, RMI, ROOT, free_port, in_turns, need, report
from storage import SIZE, filled, running, timed_fio
from with_spdk import configuration, disk, output_of

# The third is a control, which shows the noise.
PAIRS = [("with", "without"), ("without, again", "without")]


def build_without() -> Path:
    target = BUILT.parent / "without-figures"
    settings = os.environ | {"RUSTFLAGS": "--cfg rmi_without_figures", "CARGO_TARGET_DIR": str(target)}
    subprocess.run(["cargo", "build", "--release", "--package=rmi-cli", "--features=spdk"], cwd=ROOT, env=settings, check=True)
    return target / "release" / "rmi"


def null_read(cpu: int, program: Path, config: Path) -> float:
    load = ["-q", 32, "-o", 4096, "-w", "randread", "-t", 0.5]
    return 1e9 / json.loads(output_of(cpu, program, "bench", "io", "--bdev", "disk", "-c", config, "--json", *load))["iops"]


def metrics(rounds: int, cpus: list[int]) -> list[object]:
    need("fio", "fio", "--version")
    without = build_without()
    programs = {"with": RMI, "without": without, "without, again": without}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        config = configuration(Path(folder, "bdev.json"), bdev=disk("null"))
        reads = {name: partial(null_read, cpus[0], program, config) for name, program in programs.items()}
        report("Reads of a null bdev, depth 32, 1 core", "ns", in_turns(rounds, reads), *PAIRS)
        loads: dict[str, Callable[[], float]] = {}
        for number, (name, program) in enumerate(programs.items()):
            socket, metrics = Path(folder, f"{number}.sock"), ["--metrics", free_port()] if name == "with" else []
            stack.enter_context(running(cpus[:1], [program, "serve", "--memory", SIZE, "--nbd", f"unix:{socket}", *metrics]))
            loads[name] = timed_fio(cpus[1:], *filled(cpus, socket), "--rw=randread", "--iodepth=32")
        report("NBD reads of memory, depth 32, 1 core", "µs", in_turns(rounds, loads), *PAIRS)
    return []
