"""Running contestants in turns, and reporting their ratios."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import chart

ROOT = Path(__file__).resolve().parent.parent
BUILT = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release"
RMI, RUST_PEERS = BUILT / "rmi", BUILT / "rmi-peers"


def succeeds(*command):
    return bool(shutil.which(command[0])) and subprocess.run(command, capture_output=True).returncode == 0


def need(package, *probe):
    if succeeds(*probe):
        return
    print(f"scripts/compare: installing {package}", file=sys.stderr)
    sudo = [] if os.geteuid() == 0 else ["sudo"]
    succeeds(*sudo, "apt-get", "update")
    succeeds(*sudo, "apt-get", "install", "-y", "--no-install-recommends", package)
    if not succeeds(*probe):
        sys.exit(f"scripts/compare: could not install {package}; install it with your package manager")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(what, is_ready):
    deadline = time.monotonic() + 30
    while not is_ready():
        if time.monotonic() > deadline:
            sys.exit(f"scripts/compare: {what} did not start")
        time.sleep(0.05)


def result_of(cpus, *command):
    """Runs a contestant on `cpus`, and returns the JSON object that it prints."""
    output = subprocess.check_output(
        [str(word) for word in command], preexec_fn=lambda: os.sched_setaffinity(0, cpus), timeout=3600
    )
    return json.loads(output)


def in_turns(rounds, contestants):
    """Returns each contestant's figures, by round. The order is reversed in every other round."""
    figures = {name: [] for name in contestants}
    for number in range(rounds):
        for name in list(contestants)[:: -1 if number % 2 else 1]:
            figures[name].append(contestants[name]())
    return figures


def report(title, unit, figures, *pairs):
    """Prints the figures, and for each pair how many times faster the first is."""
    print(f"\n{title}")
    for name, values in figures.items():
        print(f"  {name:<20}{median(values):>10.3f} {unit:<8}({min(values):.3f} to {max(values):.3f})")
    for ours, theirs in pairs:
        ratios = [b / a for a, b in zip(figures[ours], figures[theirs])]
        print(f"  {ours} against {theirs}: {median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")
    sys.stdout.flush()
    return chart.Panel(title, unit, {name: median(values) for name, values in figures.items()})


def value_of(cpus, *command):
    return lambda: result_of(cpus, *command)["value"]
