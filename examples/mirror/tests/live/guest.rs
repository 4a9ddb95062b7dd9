//! Everything at once: the kernel's NVMe-oF/RDMA initiator, SPDK's target, and verbs between the nodes.

use rmi_testkit::process::assert_mentions;

#[test]
#[ignore = "needs the guest; scripts/test runs it"]
fn needs_guest_for_the_kernels_rdma_initiator_with_no_bounce() {
    let (place, root) = (crate::place(600), env!("CARGO_MANIFEST_DIR"));
    let scripts = format!("{root}/../../scripts");
    let output = place.run(&format!(
        "'{scripts}/guest' --cpus 4 --memory 4G '{scripts}/soft-roce' bash -e '{root}/tests/live/guest.sh' \"$RMI\""
    ));
    assert_eq!(output.matches("err= 0").count(), 2, "{output}");
    assert_eq!(output.matches("bounces: 0\n").count(), 2, "{output}");
    assert_mentions(&output, &["the copies are identical"]);
}
