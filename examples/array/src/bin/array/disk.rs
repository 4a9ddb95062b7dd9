//! A node's file or raw device.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rmi::block::{BlockDevice, FileDevice, FileOptions};
use rmi_array::{Layout, Shape, Store};
use serde::{Deserialize, Serialize};

/// What a disk is made for.
#[derive(clap::Args, Serialize, Deserialize)]
pub struct Role {
    /// The pool's name, the same on all of its disks
    #[arg(long, value_name = "NAME")]
    pub pool: String,
    /// This node's number, from 0. It is the node's place in `serve --nodes`
    #[arg(long)]
    pub number: usize,
    /// How many nodes the pool has
    #[arg(long, value_name = "NODES")]
    pub of: usize,
    /// 2+1, or 4+2 for six or more nodes
    #[arg(long, default_value = "2+1")]
    pub layout: Layout,
    /// How much of the disk to use, the same on all [default: all of it]
    #[arg(long, value_parser = rmi_values::size::<u64>)]
    pub size: Option<u64>,
    /// Destroy what the disk holds
    #[arg(long)]
    #[serde(default)]
    pub force: bool,
}

#[derive(clap::Args)]
pub struct Format {
    /// The file or raw device. A missing file is created, with `--size`
    pub disk: PathBuf,
    #[command(flatten)]
    pub role: Role,
}

/// Without `raw`, a file that has an array's label is refused.
fn options() -> FileOptions {
    FileDevice::options().raw(true)
}

impl Role {
    fn shape(&self, disk_bytes: u64) -> Result<Shape> {
        let shape = Shape::new(
            &self.pool,
            self.layout,
            self.of,
            self.size.unwrap_or(disk_bytes),
        )?;
        anyhow::ensure!(
            self.number < self.of,
            "`--number` must be from 0 to {}",
            self.of - 1
        );
        Ok(shape)
    }

    pub fn apply(&self, device: &dyn BlockDevice) -> Result<Shape> {
        let shape = self.shape(device.info().size)?;
        Store::format(device, &shape, self.number, self.force)?;
        Ok(shape)
    }
}

impl Format {
    pub fn run(&self) -> Result<()> {
        let (path, is_new) = (&self.disk, !self.disk.exists());
        let formatted = self
            .format(is_new)
            .with_context(|| format!("could not format {}", path.display()));
        crate::say(format_args!(
            "{} is node {} of {}",
            path.display(),
            self.role.number,
            formatted?
        ));
        Ok(())
    }

    /// A file that is too short grows to `--size`, if it is empty or `--force` gives its data up.
    fn extend_if_allowed(&self) -> Result<()> {
        let found = std::fs::metadata(&self.disk)?;
        if let Some(size) = self.role.size.filter(|&it| {
            found.is_file() && found.len() < it && (self.role.force || found.len() == 0)
        }) {
            let size = self.role.shape(size)?.disk_bytes().max(found.len());
            // This refuses one that is in use.
            let _held = (found.len() >= 4096)
                .then(|| options().open(&self.disk))
                .transpose()?;
            std::fs::File::options()
                .write(true)
                .open(&self.disk)?
                .set_len(size)?;
        }
        Ok(())
    }

    fn format(&self, is_new: bool) -> Result<Shape> {
        if !is_new {
            self.extend_if_allowed()?;
            let shape = self.role.apply(&options().open(&self.disk)?)?;
            return reserve(&self.disk, &shape).map(|()| shape);
        }
        let shape = self.role.shape(
            self.role
                .size
                .context("it does not exist; add `--size` to create it")?,
        )?;
        let device = options()
            .create_if_missing(shape.disk_bytes())
            .open(&self.disk)?;
        let formatted = reserve(&self.disk, &shape).and_then(|()| self.role.apply(&device));
        formatted.inspect_err(|_| drop(std::fs::remove_file(&self.disk)))
    }
}

/// So that the file system cannot run out of space under the pool.
fn reserve(path: &Path, shape: &Shape) -> Result<()> {
    if !path.is_file() {
        return Ok(());
    }
    let file = rmi::fs::File::options().write(true).open(path)?;
    match file.allocate(0, shape.disk_bytes()) {
        Err(error) if error.kind() == std::io::ErrorKind::Unsupported => Ok(()),
        reserved => reserved
            .and_then(|()| file.sync_all())
            .context("could not reserve its space"),
    }
}

pub fn open(path: &Path, direct: bool) -> Result<Store> {
    let device = options().direct(direct).open(path)?;
    Store::open(device).with_context(|| format!("could not use {}", path.display()))
}
