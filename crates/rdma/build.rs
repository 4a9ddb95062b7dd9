//! Compiles the shim over libibverbs' inline functions.

fn main() {
    const SHIM: &str = "src/wire/verbs/shim.c";
    println!("cargo::rerun-if-changed={SHIM}");
    #[cfg(feature = "verbs")]
    if let Err(error) = cc::Build::new()
        .file(SHIM)
        .opt_level(2)
        .try_compile("rmi_verbs")
    {
        println!(
            "cargo::error=the feature `verbs` needs libibverbs' headers (libibverbs-dev, or rdma-core-devel): {error}"
        );
    }
}
