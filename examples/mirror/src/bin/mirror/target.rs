//! `mirror target`: the volume as a bdev, which SPDK's targets export.

use std::process::ExitCode;

use rmi::spdk::rpc::MethodResult;
use rmi::spdk::{self, Registration, Spdk};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Create {
    name: String,
    node: crate::node::Options,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Delete {
    name: String,
}

fn create(params: Create) -> MethodResult<String> {
    let mirror = params.node.start().map_err(|error| format!("{error:#}"))?;
    let registration = Registration::new(&params.name).saved_as("bdev_mirror_create", &params);
    registration.register(mirror)?;
    Ok(params.name)
}

pub fn main(arguments: Vec<String>) -> ExitCode {
    let builder = Spdk::builder()
        .rpc_method("bdev_mirror_create", create)
        .rpc_method("bdev_mirror_delete", |Delete { name }| {
            Ok(spdk::unregister(&name)?)
        });
    spdk::target::main_with(
        builder,
        ["mirror target".to_owned()].into_iter().chain(arguments),
    )
}
