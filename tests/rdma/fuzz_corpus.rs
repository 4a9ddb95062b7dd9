//! Replays `fuzz/rdma-cases`: the fuzzer's seeds, and whatever it has found.

use std::fs;

use rmi_rdma::raw::{check_frames, check_handshake};

#[test]
fn every_case_is_parsed_or_refused_wherever_it_is_cut_off() {
    let _limit = rmi_testkit::time_limit();
    let cases = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/fuzz/rdma-cases")).unwrap();
    let cases = Vec::from_iter(cases.map(|case| fs::read(case.unwrap().path()).unwrap()));
    assert!(!cases.is_empty());
    for case in cases {
        for len in 0..=case.len() {
            check_handshake(&case[..len]);
            check_frames(&case[..len]);
        }
    }
}
