# The SPDK suite. scripts/test reads this in, where pkg-config finds SPDK.

command -v iscsi-inq >/dev/null || install_package libiscsi-bin
# SPDK's rpc.py, as its makers package it.
python=$(realpath -m "$target/spdk-python")
if [ ! -x "$python/bin/spdk-rpc" ]; then
  python3 -m venv "$python" || { install_package python3-venv && python3 -m venv "$python"; }
  "$python/bin/pip" install --quiet spdk==26.1
fi
PATH=$python/bin:$(pkg-config --libs-only-L spdk_bdev | sed 's/^-L\([^ ]*\).*/\1/')/../bin:$PATH

step "building, with SPDK" cargo build "${with_features[@]}" --bins --examples
if $long; then
  RMI_OUTSIDE_TARGET=$(scripts/build-outside-target)
else
  RMI_OUTSIDE_TARGET=$(realpath "$target/debug/examples/target")
  left_out+=("the build of examples/target.rs as a crate of its own with LTO, which --long adds")
fi
export RMI_OUTSIDE_TARGET

# The emulator lacks some instructions, so an SPDK that was built for this very CPU may not start.
starts_in_the_guest() {
  [[ $(scripts/guest --time 180 "$target/debug/examples/blobstore") = *"hello, blob"* ]] &&
    spdk_starts_in_the_guest=true
}
only_if needs_tools "SPDK's spdk_nvme_perf, spdk_dd, spdk_tgt and spdk_top" \
  hash spdk_nvme_perf spdk_dd spdk_tgt spdk_top
only_if needs_guest "QEMU, and an SPDK that starts in it (--target-arch=haswell)" starts_in_the_guest
if pkg-config --exists spdk_bdev_rbd; then
  for tool in ceph-mon:ceph-mon ceph-osd:ceph-osd rbd:ceph-common; do
    command -v "${tool%:*}" >/dev/null || install_package "${tool#*:}"
  done
fi
only_if needs_ceph "an SPDK with its RBD module (--with-rbd)" pkg-config --exists spdk_bdev_rbd

step "example blobstore" "$target/debug/examples/blobstore"
step "the SPDK suite" cargo nextest run "${with_features[@]}" --test spdk --test target --test durable -- "${chosen[@]}"
if $long; then
  step "the gateway" cargo nextest run "${with_features[@]}" --test gateway -- "${chosen[@]}"
  step "the mirror, in the guest" cargo nextest run --no-tests=warn "${with_features[@]}" --test live -- "${chosen[@]}" needs_guest
else
  step "the gateway" cargo nextest run "${with_features[@]}" --test gateway -- "${chosen[@]}" --skip needs_guest
  left_out+=("the gateway's and the mirror's tests in the guest, which --long adds")
fi
step "doctests, with SPDK" cargo test "${with_features[@]}" --doc -- spdk
