# The SPDK suite. scripts/test reads this in, where pkg-config finds SPDK.

for tool in iscsi-inq:libiscsi-bin clang:clang; do
  command -v "${tool%:*}" >/dev/null || install_package "${tool#*:}"
done
# SPDK's rpc.py, as its makers package it.
python=$(realpath -m "$target/spdk-python")
if [ ! -x "$python/bin/spdk-rpc" ]; then
  python3 -m venv "$python" || { install_package python3-venv && python3 -m venv "$python"; }
  "$python/bin/pip" install --quiet spdk==26.1
fi
PATH=$python/bin:$(pkg-config --libs-only-L spdk_bdev | sed 's/^-L\([^ ]*\).*/\1/')/../bin:$PATH

with_spdk=(--locked --workspace --features spdk)
step "clippy, with SPDK" cargo clippy "${with_spdk[@]}" --all-targets -- -D warnings
step "rustdoc, with SPDK" env RUSTDOCFLAGS="-D warnings" cargo doc "${with_spdk[@]}" --no-deps \
  --exclude rmi-spdk-sys
step "building, with SPDK" cargo build "${with_spdk[@]}" --bins --examples
RMI_OUTSIDE_TARGET=$(scripts/build-outside-target)
export RMI_OUTSIDE_TARGET

# The emulator lacks some instructions, so an SPDK that was built for this very CPU may not start.
starts_in_the_guest() {
  [[ $(scripts/guest --time 180 "$target/debug/examples/blobstore") = *"hello, blob"* ]]
}
only_if needs_tools "SPDK's spdk_nvme_perf and spdk_dd" command -v spdk_nvme_perf spdk_dd
only_if needs_guest "QEMU, and an SPDK that starts in it (--target-arch=haswell)" starts_in_the_guest

step "example blobstore" "$target/debug/examples/blobstore"
step "the SPDK suite" cargo test "${with_spdk[@]}" --test spdk --test target -- "${chosen[@]}"
step "doctests, with SPDK" cargo test "${with_spdk[@]}" --doc -- spdk
