# The RDMA suite on the verbs transport, in the guest. scripts/test reads this in.

# Prints the path of the test program $1, which has been built with the other arguments.
program_of() {
  cargo test "${@:2}" --no-run 2>&1 | sed -n "s|.*Executable tests/$1/main.rs (\(.*\))\$|\1|p" | grep .
}
commands="$(program_of rdma "${optimised[@]}" --tests) --include-ignored --skip needs_network --test-threads 1
  $target/tested/rmi bench rdma --transport verbs --device rxe_a0 --pairs 2 --time 0.01"
if $spdk_starts_in_the_guest; then
  commands+=$'\n'"$(program_of spdk "${with_features[@]}" --test spdk --test target) --ignored needs_roce"
else
  left_out+=("the test of SPDK's buffers on verbs, which needs an SPDK that starts in the guest")
fi
step "the RDMA suite, on Soft-RoCE" scripts/guest --cpus 4 --time 880 scripts/soft-roce \
  env RMI_TEST_TRANSPORT=verbs bash -ec "$commands"
