//! A whole SPDK target, with a bdev of its own that is made and saved over RPC.
//!
//! ```sh
//! cargo run --features spdk --example target -- --config target.json
//! ```

use std::path::PathBuf;
use std::process::ExitCode;

use rmi::block::FileDevice;
use rmi::spdk::rpc::MethodResult;
use rmi::spdk::{self, Registration, Spdk};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Create {
    name: String,
    path: PathBuf,
    size: u64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Delete {
    name: String,
}

fn create(params: Create) -> MethodResult<String> {
    let options = FileDevice::options().create_if_missing(params.size);
    Registration::new(&params.name)
        .saved_as("bdev_file_create", &params)
        .register(options.open(&params.path)?)?;
    Ok(params.name)
}

fn main() -> ExitCode {
    let builder = Spdk::builder()
        .rpc_method("bdev_file_create", create)
        .rpc_method("bdev_file_delete", |Delete { name }| {
            Ok(spdk::unregister(&name)?)
        });
    spdk::target::main(builder)
}
