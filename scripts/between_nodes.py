"""The tcp transport against bare sockets, UCX and Go, and the verbs transport against perftest in the guest."""

import json
import re
import subprocess
import sys
import time
from collections.abc import Callable

from rounds import BUILT, RMI, ROOT, RUST_PEERS, free_port, in_turns, need, report, result_of, value_of

PERFTEST = {
    "message": ("ib_send_lat", 64),
    "read-512": ("ib_read_lat", 512),
    "write-512": ("ib_write_lat", 512),
    "read-8k": ("ib_read_lat", 8192),
    "write-8k": ("ib_write_lat", 8192),
}


def one_pair(cpus, work, *options):
    """Each end is a process with a core of its own."""

    def nanoseconds():
        command = [RMI, "bench", "rdma", *options]
        listen = [*command, "--listen=127.0.0.1:0", f"--cores={cpus[1]}"]
        with subprocess.Popen(listen, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
            try:
                connect = f"--connect={server.stdout.readline().split()[-1]}"
                run = [connect, "--json", "--pairs=1", "--links=dedicated", f"--work={work}", "--time=0.6"]
                return result_of(cpus[:1], *command, *run)["rows"][0]["p50_us"] * 1000
            finally:
                server.terminate()

    return nanoseconds


def dedicated_against_shared(rounds, title, cpus, *options):
    cells = {}
    for _ in range(rounds):
        for row in result_of(cpus, RMI, "bench", "rdma", "--json", *options)["rows"]:
            cells.setdefault((row["work"], row["pairs"]), {}).setdefault(row["links"], []).append(row["p50_us"])
    for (work, pairs), figures in cells.items():
        report(f"{title}: {work}, pairs: {pairs}", "us", figures, ("dedicated", "shared"))


def served(cpus: list[int], program: list[object], *work: object) -> Callable[[], float]:
    """A client of `program`'s own server. Each has a core."""

    def nanoseconds() -> float:
        port = free_port()
        with subprocess.Popen(list(map(str, ["taskset", "-c", cpus[1], *program, "serve", port]))) as server:
            try:
                return float(result_of(cpus[:1], *program, *work, port)["value"])
            finally:
                server.kill()

    return nanoseconds


def ucx(cpus: list[int], test: str, count: int, *options: str) -> Callable[[], float]:
    """Tagged messages of 64 bytes: the median latency, or the time for each in a stream."""

    def nanoseconds() -> float:
        def on(cpu: int) -> list[str]:
            return ["env", "UCX_TLS=tcp", "UCX_NET_DEVICES=lo", "taskset", "-c", str(cpu), "ucx_perftest", "-p", port]

        port = str(free_port())
        run = [*on(cpus[0]), "127.0.0.1", "-t", test, "-s", "64", "-n", str(count), "-f", "-v", *options]
        with subprocess.Popen(on(cpus[1]), stdout=subprocess.DEVNULL) as server:
            try:
                for _ in range(50):
                    output = subprocess.run(run, capture_output=True, text=True, timeout=300).stdout
                    # The columns are the count, and the median, the latest and the overall time.
                    if found := re.search(rf"^{count},([\d.]+),[^,]+,([\d.]+)", output, re.MULTILINE):
                        return float(found[1 if test == "tag_lat" else 2]) * 1000
                    time.sleep(0.1)
            finally:
                server.kill()
        sys.exit(f"scripts/compare: ucx_perftest failed: {output}")

    return nanoseconds


def tcp(rounds, cpus):
    need("ucx-utils", "which", "ucx_perftest")
    ours, bare = one_pair(cpus, "message", "--transport=tcp"), value_of(cpus, RUST_PEERS, "sockets", "ping-pong")
    figures = in_turns(rounds, {"rmi": ours, "bare sockets": bare, "UCX": ucx(cpus, "tag_lat", 50_000)})
    report("A message over TCP, one way", "ns", figures, ("rmi", "bare sockets"), ("rmi", "UCX"))
    peers = [RUST_PEERS, "rmi"]
    for count in [1, 32]:
        streams = {"rmi": served(cpus, peers, "stream", count), "UCX": ucx(cpus, "tag_bw", 200_000, "-O", str(count))}
        report(f"A stream over TCP, with sends under way: {count}", "ns", in_turns(rounds, streams), ("rmi", "UCX"))
    callers = {"rmi": served(cpus, peers, "calls"), "Go net/rpc": served(cpus, [BUILT / "peers-go"], "calls")}
    report("Small typed calls over TCP, 64 callers", "ns", in_turns(rounds, callers), ("rmi", "Go net/rpc"))
    dedicated_against_shared(min(rounds, 3), "TCP", cpus, "--transport=tcp", "--pairs=1,16,64", "--time=0.15")
    return []


def perftest(program, size):
    command = [program, "--ib-dev=rxe_a0", "--gid-index=1", f"--size={size}", "--iters=5000", "--CPU-freq"]
    server = subprocess.Popen(["taskset", "-c", "1", *command], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    for _ in range(50):
        client = subprocess.run(["taskset", "-c", "0", *command, "127.0.0.1"], capture_output=True, text=True, timeout=300)
        # The columns are the size, the count, and the least, the greatest and the median time.
        if found := re.search(rf"^\s*{size}\s+\d+\s+\S+\s+\S+\s+(\S+)", client.stdout, re.MULTILINE):
            server.wait()
            return float(found[1]) * 1000
        time.sleep(0.2)
    server.kill()
    sys.exit(f"scripts/compare: {program} failed: {client.stderr}")


def verbs(rounds, _):
    need("perftest", "which", "ib_send_lat")
    for cpus, part in [(2, "latency"), (4, "sharing")]:
        guest = [ROOT / "scripts/guest", "--cpus", cpus, "--time", 3600, ROOT / "scripts/soft-roce"]
        subprocess.run(list(map(str, [*guest, sys.executable, "-B", __file__, json.dumps([part, rounds])])), check=True)
    return []


def in_the_guest(part, rounds):
    options = ["--transport=verbs", "--device=rxe_a0"]
    if part == "sharing":
        return dedicated_against_shared(min(rounds, 3), "Emulated Soft-RoCE", range(4), *options, "--pairs=2,16,64", "--time=0.6")
    for work, (program, size) in PERFTEST.items():
        contestants = {"rmi": one_pair([0, 1], work, *options), program: lambda: perftest(program, size)}
        report(f"Emulated Soft-RoCE: {work}", "ns", in_turns(rounds, contestants), ("rmi", program))


if __name__ == "__main__":
    in_the_guest(*json.loads(sys.argv[1]))
