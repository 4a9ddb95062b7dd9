//! A real kernel's ext4, on a volume that the guest has as a vhost-user disk.

use std::thread;

use rmi_array::Health;
use rmi_testkit::process::{Signal, assert_mentions};

use crate::nodes::{Nodes, wait_for};

/// fio goes on until the test marks the last block of the disk, which is outside the file system.
const INSIDE: &str = r#"
modprobe --all virtio_blk crc32c_generic ext4
until [ -b /dev/vda ]; do sleep 0.1; done
mkfs.ext4 -q /dev/vda 63M; mkdir /run/mnt; mount /dev/vda /run/mnt
job="--name=data --directory=/run/mnt --size=4M --numjobs=2 --thread --rw=randwrite --bsrange=4k-64k --direct=1
  --ioengine=libaio --iodepth=16 --fsync=32 --verify=crc32c --verify_fatal=1 --verify_state_save=0 --output=/run/report"
echo mounted
until dd if=/dev/vda bs=1M skip=63 iflag=direct status=none | grep -q enough; do fio $job; done
cp -a /usr/share/common-licenses /run/mnt; fstrim /run/mnt; umount /run/mnt
e2fsck -fn /dev/vda
mount /dev/vda /run/mnt; fio $job --verify_only; diff -r /usr/share/common-licenses /run/mnt/common-licenses
echo "all is there"
"#;

#[test]
#[ignore = "needs etcd and the guest; scripts/test runs it"]
fn needs_etcd_and_a_vm_whose_ext4_survives_the_death_of_each_node() {
    let nodes = &Nodes::within(600).formatted("64M");
    let (_etcd, option) = nodes.start_etcd();
    let start = |number| {
        let export = "--export \"home --vhost-user $SOCKETS/socket\"";
        nodes.start(
            number,
            &format!(
                "{option} --timeout 2 {}",
                if number == 1 { export } else { "" }
            ),
        )
    };
    let mut processes = [0, 1, 2].map(start);
    nodes.run(0, "create home --size 64M");
    wait_for(|| nodes.place.socket().exists().then_some(()));
    std::fs::write(nodes.place.path("inside"), INSIDE).unwrap();
    let said = || std::fs::read_to_string(nodes.place.path("said")).unwrap_or_default();

    thread::scope(|s| {
        let guest = s.spawn(|| {
            nodes.place.run(&format!(
                "'{}/../../scripts/guest' --memory 1G --qemu -object --qemu memory-backend-memfd,id=memory,size=1G,share=on \
                 --qemu -machine --qemu memory-backend=memory --qemu -device --qemu vhost-user-blk-pci,chardev=disk \
                 --qemu -chardev --qemu \"socket,id=disk,path=$SOCKETS/socket,reconnect=1\" sh -e inside >said || cat said",
                env!("CARGO_MANIFEST_DIR")
            ))
        });
        let wait_for_writes = || {
            let written = || {
                nodes
                    .wait_until(1, |it| it.space.is_some())
                    .space
                    .unwrap()
                    .client_writes
            };
            let before = written();
            wait_for(|| (written() != before || guest.is_finished()).then_some(()));
        };
        wait_for(|| (said().contains("mounted") || guest.is_finished()).then_some(()));
        for victim in [0, 2, 1] {
            nodes.wait_until(victim, |it| it.health == Health::Healthy);
            nodes.run(victim, "promote");
            wait_for_writes();
            processes[victim].end(Signal::KILL);
            if victim != 1 {
                wait_for_writes();
            }
            processes[victim] = start(victim);
        }
        wait_for_writes();
        assert_eq!(
            nodes
                .client(0, "home")
                .write(63 << 20, &b"enough\n\n".repeat(64)),
            0
        );
    });
    assert_mentions(&said(), &["all is there"]);
    nodes.run(0, "scrub");
}
