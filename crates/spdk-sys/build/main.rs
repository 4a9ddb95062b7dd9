//! Finds an installed SPDK, generates bindings to its headers, and links its libraries.

#[cfg(feature = "spdk")]
mod anchors;
#[cfg(feature = "spdk")]
mod bindings;
#[cfg(feature = "spdk")]
mod install;
#[cfg(feature = "spdk")]
mod linking;
#[cfg(feature = "spdk")]
mod symbols;

fn main() {
    println!("cargo::rerun-if-changed=build");
    println!("cargo::rustc-check-cfg=cfg(has_private_subsystems)");
    println!("cargo::rustc-check-cfg=cfg(has_vhost)");
    #[cfg(feature = "spdk")]
    if let Err(message) = install::Install::find().and_then(|install| {
        if install.libraries.iter().any(|name| name == "spdk_vhost") {
            println!("cargo::rustc-cfg=has_vhost");
        }
        bindings::generate(&install)?;
        symbols::generate(&install)?;
        linking::link(&install)
    }) {
        println!("cargo::error={}", message.replace('\n', " "));
    }
}
