//! What the commands that need SPDK say in a build without it.

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use rmi::RuntimeBuilder;
use rmi::block::MemoryDevice;

use crate::{Failure, failed};

fn missing<T>() -> Result<T, Failure> {
    Err(failed(
        "this rmi was built without SPDK; install SPDK, and build with `--features spdk`",
    ))
}

pub fn target(_: Vec<OsString>) -> Result<ExitCode, Failure> {
    missing()
}

pub fn identify(_: Option<&str>, _: bool) -> Result<(), Failure> {
    missing()
}

pub fn with_bdev<T>(
    _: RuntimeBuilder,
    _: (&Path, &str),
    _: bool,
    _: impl FnOnce(&MemoryDevice) -> Result<T, Failure>,
) -> Result<T, Failure> {
    missing()
}
