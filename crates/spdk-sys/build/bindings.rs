//! Runs bindgen over SPDK's public headers.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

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
    "keyring_module",
    "log",
    "module/bdev/nvme",
    "nvme",
    "nvmf_cmd",
    "nvmf_transport",
    "rpc",
    "scsi",
    "thread",
    "uuid",
    "version",
    "vhost",
];

/// `spdk/scsi.h` includes a header that SPDK does not install, and uses nothing of it. Returns a
/// folder that has an empty one.
fn stand_ins(out: &Path) -> io::Result<PathBuf> {
    let folder = out.join("include");
    fs::create_dir_all(folder.join("spdk_internal"))?;
    fs::write(folder.join("spdk_internal/trace_defs.h"), "")?;
    Ok(folder)
}

pub fn generate(install: &Install) -> Result<(), String> {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets this"));
    let stand_ins = stand_ins(&out).map_err(|error| error.to_string())?;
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
        .clang_arg(format!("-idirafter{}", stand_ins.display()))
        .clang_arg("-D_GNU_SOURCE")
        .allowlist_item("(spdk|SPDK)_.*|vsnprintf|fopencookie|setvbuf")
        .blocklist_type("iovec")
        // Rust cannot lay out their bit fields, or their mix of packing and alignment.
        .opaque_type("spdk_nvme_(feat_async_event_configuration.*|ctrlr_data|tcp_cmd|tcp_rsp)")
        .opaque_type("spdk_nvmf_fabric_(connect|prop_get)_rsp|spdk_bdev_ext_io_opts")
        .opaque_type("spdk_nvmf_transport_opts")
        .prepend_enum_name(false)
        .derive_default(true)
        .derive_debug(false)
        .generate_comments(false)
        .formatter(bindgen::Formatter::None)
        .generate()
        .map_err(|error| format!("bindgen could not read SPDK's headers: {error}"))?;
    bindings
        .write_to_file(out.join("bindings.rs"))
        .map_err(|error| error.to_string())
}
