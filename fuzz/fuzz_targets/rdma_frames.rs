//! The parsers of `rmi::rdma`'s frames.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| rmi_rdma::raw::check_frames(bytes));
