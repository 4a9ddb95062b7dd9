//! The commands that need SPDK: `rmi target` and `rmi identify`, and SPDK for `rmi bench io`.

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;
use std::{fmt, io};

use rmi::RuntimeBuilder;
use rmi::spdk::nvme::{self, Controller, Identity};
use rmi::spdk::{Bdev, Spdk, SpdkBuilder};
use rmi_runtime::raw::hosting::printable;
use serde::Serialize;

use crate::{Failure, failed, print};

pub fn target(arguments: Vec<OsString>) -> Result<ExitCode, Failure> {
    let arguments = std::iter::once("rmi target".into()).chain(arguments);
    Ok(rmi::spdk::target::main_with(Spdk::builder(), arguments))
}

pub fn with_spdk<T: Send>(
    builder: SpdkBuilder,
    work: impl FnOnce() -> Result<T, Failure> + Send,
) -> Result<T, Failure> {
    let log = tracing_subscriber::fmt().with_max_level(tracing::Level::WARN);
    log.with_writer(io::stderr).init();
    let spdk = builder.start().map_err(|error| match error {
        rmi::spdk::Error::Runtime(error) => error.into(),
        error => failed(error),
    })?;
    let outcome = spdk.block_on(work)?;
    spdk.shutdown(Duration::from_secs(30)).map_err(failed)?;
    Ok(outcome)
}

pub fn with_bdev<T: Send>(
    runtime: RuntimeBuilder,
    (config, name): (&Path, &str),
    writes: bool,
    work: impl FnOnce(&Bdev) -> Result<T, Failure> + Send,
) -> Result<T, Failure> {
    with_spdk(Spdk::builder().runtime(runtime).config_file(config), || {
        let open = if writes {
            Bdev::open
        } else {
            Bdev::open_read_only
        };
        work(&open(name).map_err(failed)?)
    })
}

#[derive(Serialize)]
struct Controllers {
    controllers: Vec<Identity>,
}

pub fn identify(address: Option<&str>, json: bool) -> Result<(), Failure> {
    let is_remote =
        address.is_some_and(|it| it.contains("trtype") && !it.to_lowercase().contains("pcie"));
    let controllers = with_spdk(Spdk::builder().pci(!is_remote), || {
        let addresses = match address {
            Some(address) if !is_remote || address.contains("subnqn") => vec![address.to_owned()],
            _ => nvme::probe(address).map_err(failed)?,
        };
        let identify = |address: &String| Ok(Controller::connect(address)?.identity().clone());
        addresses
            .iter()
            .map(identify)
            .collect::<Result<Vec<_>, Failure>>()
    })?;
    if controllers.is_empty() {
        return Err(failed(
            "found no NVMe controller; bind one with SPDK's setup.sh, or give an address",
        ));
    }
    print(&Controllers { controllers }, json)
}

impl fmt::Display for Controllers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, it) in self.controllers.iter().enumerate() {
            let (gap, cache) = (
                if index > 0 { "\n" } else { "" },
                if it.has_write_cache { "a" } else { "no" },
            );
            let [address, model, serial, firmware, nqn] =
                [&it.address, &it.model, &it.serial, &it.firmware, &it.nqn].map(|it| printable(it));
            write!(
                f,
                "{gap}{address}\n  {model}, serial {serial}, firmware {firmware}"
            )?;
            write!(f, "\n  {nqn}, with {cache} volatile write cache")?;
            for it in &it.namespaces {
                let size = indicatif::BinaryBytes(it.size);
                write!(
                    f,
                    "\n  namespace {}: {size} in blocks of {}, {}",
                    it.id, it.block_size, it.uuid
                )?;
            }
        }
        Ok(())
    }
}
