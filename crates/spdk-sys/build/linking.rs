//! Tells cargo what to link, in a way that reaches every downstream binary.
//!
//! Nothing refers to SPDK's modules: they register themselves from constructors. So archives are
//! linked whole, and shared modules, which the linker would drop, are loaded at the start.

use std::env;

use crate::anchors;
use crate::install::Install;

/// These bring SPDK's own reactors and their schedulers.
pub fn is_replaced(library: &str) -> bool {
    matches!(library, "spdk_event" | "spdk_event_scheduler")
        || library.starts_with("spdk_scheduler")
}

pub fn link(install: &Install) -> Result<(), String> {
    println!("cargo::rerun-if-env-changed=RMI_SPDK_LINK");
    let is_static = match env::var("RMI_SPDK_LINK").as_deref() {
        Ok("static") => true,
        Ok("shared") => false,
        Ok(other) => {
            return Err(format!(
                "RMI_SPDK_LINK is `{other}`, but must be static or shared"
            ));
        }
        Err(_) => install.path_of("spdk_bdev", "a").is_some(),
    };
    let suffix = if is_static { "a" } else { "so" };
    if install.path_of("spdk_bdev", suffix).is_none() {
        return Err(format!(
            "found no libspdk_bdev.{suffix} in {:?}",
            install.library_folders
        ));
    }
    for folder in &install.library_folders {
        println!("cargo::rustc-link-search=native={}", folder.display());
    }
    let (mut modules, mut needed) = (Vec::new(), Vec::new());
    for library in install
        .libraries
        .iter()
        .filter(|library| !is_replaced(library))
    {
        let is_spdks = library.starts_with("spdk_") || library.starts_with("rte_");
        let path = install.path_of(library, suffix);
        path.iter()
            .for_each(|path| println!("cargo::rerun-if-changed={}", path.display()));
        let kind = match path {
            Some(_) if is_static && is_spdks => "static:+whole-archive,-bundle",
            Some(_) if is_static && library.starts_with("isal") => "static:-bundle",
            Some(path) if is_spdks => {
                modules.push(path.display().to_string());
                if library.starts_with("rte_") {
                    needed.push(path);
                }
                "dylib"
            }
            _ if is_static => "dylib",
            path => {
                needed.push(path.map_or_else(|| anchors::system_path(library), Ok)?);
                "dylib"
            }
        };
        println!("cargo::rustc-link-lib={kind}={library}");
    }
    println!("cargo::rustc-env=SHARED_MODULES={}", modules.join(":"));
    anchors::generate(&needed)
}
