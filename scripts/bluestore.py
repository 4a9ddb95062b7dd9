"""A Ceph cluster on loopback: an RBD image on a 2+1 erasure-coded pool of three BlueStore OSDs."""

import os
import subprocess
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rounds import free_port, need
from storage import running

SETTINGS = """\
[global]
fsid = {fsid}
mon_host = v2:127.0.0.1:{port}
public_addr = 127.0.0.1
cluster_addr = 127.0.0.1
ms_bind_msgr1 = false
auth_cluster_required = none
auth_service_required = none
auth_client_required = none
admin_socket =
run_dir = {folder}
log_file = {folder}/$name.log
mon_cluster_log_file = {folder}/cluster.log
osd_pool_default_pg_autoscale_mode = off
# So that a write is durable when it returns, as the array's is.
rbd_cache = false
rbd_default_features = layering
[mon]
mon_data = {folder}/mon
public_addr = v2:127.0.0.1:{port}
mon_data_avail_crit = 0
[osd]
osd_data = {folder}/osd$id
bluestore_block_size = {disk_bytes}
bluestore_block_preallocate_file = true
# A virtual disk may claim to rotate, which would give it the settings of a hard disk.
bluestore_debug_enforce_settings = ssd
crush_location = root=default host=host$id
"""


@contextmanager
def image(folder: Path, cpus: list[int], disk_bytes: int, size: str) -> Iterator[list[str]]:
    """Runs the cluster, and gives the options that point fio at the image."""
    for package, program in [("ceph-mon", "ceph-mon"), ("ceph-osd", "ceph-osd"), ("ceph-common", "rbd")]:
        need(package, program, "--version")
    folder.mkdir()
    conf, fsid, port = folder / "ceph.conf", uuid.uuid4(), free_port()
    conf.write_text(SETTINGS.format(fsid=fsid, port=port, folder=folder, disk_bytes=disk_bytes))

    def run(program: str, *arguments: object) -> None:
        subprocess.run([program, "--conf", conf, *map(str, arguments)], cwd=folder, check=True, capture_output=True, timeout=300)

    run("monmaptool", "--create", "--fsid", fsid, "--addv", "a", f"[v2:127.0.0.1:{port}]", "monmap")
    run("ceph-mon", "--mkfs", "--id", "a", "--monmap", "monmap")
    with ExitStack() as stack:
        stack.enter_context(running(cpus, ["ceph-mon", "--conf", conf, "--foreground", "--id", "a"]))
        for number in range(3):
            name = uuid.uuid4()
            (folder / f"osd{number}").mkdir()
            run("ceph", "osd", "new", name, number)
            run("ceph-osd", "--mkfs", "--id", number, "--osd-uuid", name)
            stack.enter_context(running(cpus, ["ceph-osd", "--conf", conf, "--foreground", "--id", number]))
        run("ceph", "osd", "pool", "create", "rbd", 8, 8)
        run("rados", "--pool", "rbd", "ls")
        run("ceph", "osd", "erasure-code-profile", "set", "two-plus-one", "k=2", "m=1")
        run("ceph", "osd", "pool", "create", "data", 32, 32, "erasure", "two-plus-one")
        run("ceph", "osd", "pool", "set", "data", "allow_ec_overwrites", "true")
        run("rbd", "create", "--size", size, "--data-pool", "data", "rbd/image")
        os.environ["CEPH_CONF"] = str(conf)
        stack.callback(os.environ.pop, "CEPH_CONF")
        yield ["--ioengine=rbd", "--pool=rbd", "--rbdname=image"]
