# Runs in the guest. $1 is the program. Each node is an SPDK target that exports the volume.
mirror=$1 nqn=nqn.2016-06.io.spdk:vol
cd /run
head -c 32 /dev/urandom >key
"$mirror" create 1 --name vol --size 16M --owner
"$mirror" create 2 --name vol --size 16M
devices=(none rxe_a1 rxe_b1)

for side in 1 2; do
  cat >$side.json <<END
{"subsystems": [
  {"subsystem": "bdev", "config": [{"method": "bdev_mirror_create", "params": {"name": "vol", "node": {
    "disk": "$side", "listen": "10.7.1.$side:7000", "peer": "10.7.1.$((3 - side)):7000", "key_file": "key",
    "transport": "verbs", "device": "${devices[side]}", "timeout": 60, "patience": 120}}}]},
  {"subsystem": "nvmf", "config": [
    {"method": "nvmf_create_transport", "params": {"trtype": "RDMA", "max_srq_depth": 256, "num_shared_buffers": 255}},
    {"method": "nvmf_create_subsystem", "params": {"nqn": "$nqn", "allow_any_host": true}},
    {"method": "nvmf_subsystem_add_ns", "params": {"nqn": "$nqn", "namespace": {"bdev_name": "vol"}}},
    {"method": "nvmf_subsystem_add_listener", "params": {"nqn": "$nqn", "listen_address":
      {"trtype": "RDMA", "adrfam": "IPv4", "traddr": "10.7.0.$side", "trsvcid": "4420"}}}]}]}
END
done
modprobe --all rdma_ucm nvme-rdma
for side in 1 2; do
  "$mirror" target -c $side.json -r /run/rpc$side --cores $((side + 1)) -u --nap >ready$side &
  targets[side]=$!
done
for side in 1 2; do
  until [ -s ready$side ]; do kill -0 "${targets[side]}"; sleep 0.2; done
done
until "$mirror" status 1 | grep -q '^state: *owner'; do sleep 0.5; done

# What is written through the follower is checked there, and again through the owner.
job=(--name=verify --filename=/dev/nvme0n1 --size=4M --rw=randwrite --bsrange=4k-128k --direct=1
  --ioengine=libaio --iodepth=8 --verify=crc32c --verify_fatal=1 --verify_state_save=0)
for side in 2 1; do
  nvme connect -t rdma -a 10.7.0.$side -s 4420 -n $nqn -q nqn.2016-06.io.spdk:guest -i 1 -k 60
  until [ -b /dev/nvme0n1 ]; do sleep 0.1; done
  if [ $side = 2 ]; then fio "${job[@]}" --end_fsync=1; else fio "${job[@]}" --verify_only; fi
  nvme disconnect -n $nqn
done
for side in 1 2; do "$mirror" status $side; done
for side in 1 2; do kill "${targets[side]}" && wait "${targets[side]}"; done
cmp --ignore-initial 1M --bytes 16M 1 2 && echo "the copies are identical"
