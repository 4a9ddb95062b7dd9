//! Holds the order of the layers in `src/lib.rs`.

#[test]
fn a_module_imports_only_from_earlier_layers() {
    let _limit = rmi_testkit::time_limit();
    // The root holds the macros of `sys`.
    rmi_testkit::layers::check(env!("CARGO_MANIFEST_DIR"), &["const_fn"]);
}
