# Runs in the guest. $1 is the program, $2 the folder of scripts, and $3 the port of the cluster in
# ./ceph. Two gateways serve one image, and the one that the kernel has chosen dies under fio.
gateway=$1 host=nqn.2016-06.io.spdk:guest
cp -a ceph key /run
cd /run
sleep infinity | "$2/ceph" ceph "$3" >ready2 &
servers[2]=$!
for id in 0 1; do
  "$gateway" serve -r rpc$id --ceph-conf ceph/ceph.conf --listen 127.0.0.1:442$id --id $id \
    -- --cores $id -u --nap >ready$id &
  servers[id]=$!
done
modprobe nvme-tcp
for id in 0 1 2; do
  until [ -s ready$id ]; do kill -0 "${servers[id]}"; sleep 0.2; done
done

format=--format
for id in 0 1; do
  "$gateway" -r rpc$id add a --image rbd/a --key-file key --host $host $format
  format=
  nvme connect -t tcp -a 127.0.0.1 -s 442$id -n nqn.2016-06.io.spdk:a -q $host -i 1 -k 60
done
until [ -b /dev/nvme0n1 ] && [ -e /sys/block/nvme0c1n1 ]; do sleep 0.1; done
echo "$(ls -d /sys/block/nvme0c*n1 | wc -l) paths"
field() { nvme id-ctrl /dev/nvme0 | awk -v name="$1" '$1 == name { print $3 }'; }
[ $(($(field oncs) & 32 | $(field fuses))) != 0 ] || echo "no reservations and no compare-and-write"
writes() { awk '{ print $5 }' "/sys/block/nvme0c$1n1/stat"; }

fio --name=verify --filename=/dev/nvme0n1 --size=8M --rw=randwrite --bs=16k --direct=1 --ioengine=libaio \
  --iodepth=16 --rate_iops=,100 --verify=crc32c --verify_fatal=1 --verify_state_save=0 &
fio=$!
until [ $(($(writes 0) + $(writes 1))) -ge 50 ]; do sleep 0.05; done
used=$(($(writes 1) > $(writes 0)))
before=$(writes $((1 - used)))
kill -KILL "${servers[used]}"
echo "killed the gateway in use"
wait $fio
[ "$(writes $((1 - used)))" -gt $((before + 50)) ] && echo "the other gateway took over"
