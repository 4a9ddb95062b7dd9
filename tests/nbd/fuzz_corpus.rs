//! Replays `fuzz/cases`: the fuzzer's seeds, and whatever it has found.

use std::fs;

use crate::session::Target;
use crate::support::*;

#[test]
fn every_case_is_answered_rightly_wherever_it_is_cut_off() {
    let (_limit, target) = (time_limit(), Target::start());
    let cases = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/fuzz/cases")).unwrap();
    let cases = Vec::from_iter(cases.map(|case| fs::read(case.unwrap().path()).unwrap()));
    assert!(!cases.is_empty());
    for case in cases {
        (0..=case.len()).for_each(|len| target.check(&case[..len]));
    }
}
