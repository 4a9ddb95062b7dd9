//! The parsers of `rmi::rdma`'s handshake.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| rmi_rdma::raw::check_handshake(bytes));
