//! Runs bindgen over SPDK's public headers.

use std::env;
use std::path::Path;

use crate::install::Install;

const HEADERS: &[&str] = &[
    "accel",
    "accel_module",
    "bdev",
    "bdev_module",
    "blob",
    "blob_bdev",
    "cpuset",
    "env",
    "init",
    "json",
    "jsonrpc",
    "log",
    "module/bdev/nvme",
    "nvme",
    "rpc",
    "thread",
    "uuid",
    "version",
];

pub fn generate(install: &Install) -> Result<(), String> {
    let includes: String = HEADERS
        .iter()
        .map(|name| format!("#include <spdk/{name}.h>\n"))
        .collect();
    let folders = install
        .include_folders
        .iter()
        .map(|folder| format!("-I{}", folder.display()));
    let bindings = bindgen::builder()
        .header_contents("rmi-spdk.h", &includes)
        .clang_args(folders)
        .clang_arg("-D_GNU_SOURCE")
        .allowlist_item("(spdk|SPDK)_.*|vsnprintf|fopencookie|setvbuf")
        .blocklist_type("iovec")
        // Rust cannot lay out their bit fields, or their mix of packing and alignment.
        .opaque_type("spdk_nvme_(feat_async_event_configuration.*|ctrlr_data|tcp_cmd|tcp_rsp)")
        .opaque_type("spdk_nvmf_fabric_(connect|prop_get)_rsp|spdk_bdev_ext_io_opts")
        .prepend_enum_name(false)
        .derive_default(true)
        .derive_debug(false)
        .generate_comments(false)
        .formatter(bindgen::Formatter::None)
        .generate()
        .map_err(|error| format!("bindgen could not read SPDK's headers: {error}"))?;
    let path = Path::new(&env::var_os("OUT_DIR").expect("cargo sets this")).join("bindings.rs");
    bindings
        .write_to_file(path)
        .map_err(|error| error.to_string())
}
