# The RDMA suite on the verbs transport, in the guest. scripts/test reads this in.

# Prints the path of one test program, which has been built already.
program_of() {
  cargo test "${with_features[@]}" --test "$1" --no-run 2>&1 | sed -n 's/.*Executable .*(\(.*\))$/\1/p'
}
step "building, for the guest" cargo test "${with_features[@]}" --test rdma --no-run
commands="$(program_of rdma) --include-ignored --skip needs_network --test-threads 1
  $target/debug/rmi bench rdma --transport verbs --device rxe_a0 --pairs 2 --time 0.01"
if $spdk_starts_in_the_guest; then
  commands+=$'\n'"$(program_of spdk) --ignored needs_roce"
else
  left_out+=("the test of SPDK's buffers on verbs, which needs an SPDK that starts in the guest")
fi
step "the RDMA suite, on Soft-RoCE" scripts/guest --cpus 4 --time 880 scripts/soft-roce \
  env RMI_TEST_TRANSPORT=verbs bash -ec "$commands"
