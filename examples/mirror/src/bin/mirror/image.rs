//! The file or raw device that holds a copy.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rmi::block::{self, BlockDevice, ErrorKind, FileDevice, FileOptions};
use rmi_mirror::{Replica, Shape};
use rustix::fs::{Advice, SeekFrom, fadvise, seek};

#[derive(clap::Args)]
pub struct Create {
    /// The file or raw device. It also holds 1 MiB of labels, and 4 bytes for each block
    disk: PathBuf,
    /// The volume's name, the same for both copies
    #[arg(long)]
    name: String,
    /// The volume's size, the same for both copies
    #[arg(long, value_parser = size)]
    size: u64,
    /// Give this to one copy of a new volume, and never to a copy that replaces a lost one
    #[arg(long)]
    owner: bool,
    /// 512 or 4096
    #[arg(long, value_name = "BYTES", default_value = "512")]
    block_size: u32,
    /// The unit of a catch-up [default: 1M, or more above 30G]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    region_size: Option<u64>,
}

pub fn size(text: &str) -> Result<u64, parse_size::Error> {
    parse_size::Config::new().with_binary().parse_size(text)
}

/// Without `raw`, a file that has a mirror's label is refused.
fn options() -> FileOptions {
    FileDevice::options().raw(true)
}

impl Create {
    pub fn run(&self) -> Result<()> {
        let path = &self.disk;
        let shape = Shape::new(&self.name, self.size, self.block_size, self.region_size)?;
        let mut disk = match path.exists() {
            true => options().open(path)?,
            false => options().create_if_missing(shape.disk_size()).open(path)?,
        };
        let replica = if is_all_hole(path)? {
            grow(path, shape.disk_size())?;
            drop(disk);
            disk = options().open(path)?;
            Replica::create_on_zeroes(disk, shape, self.owner)
        } else {
            Replica::create(disk, shape, self.owner)
        };
        let replica = replica.with_context(|| format!("could not use {}", path.display()))?;
        println!("{} holds {}", path.display(), replica.status().shape);
        Ok(())
    }
}

fn is_all_hole(path: &Path) -> Result<bool> {
    let no_data = Err(rustix::io::Errno::NXIO);
    Ok(path.is_file() && seek(File::open(path)?, SeekFrom::Data(0)) == no_data)
}

/// The caller has the file locked.
fn grow(path: &Path, size: u64) -> Result<()> {
    let grown = rmi::fs::File::options()
        .write(true)
        .open(path)
        .and_then(|file| {
            file.set_len(size.max(file.metadata()?.len()))?;
            file.sync_all()
        });
    grown.with_context(|| format!("could not make room for checksums in {}", path.display()))
}

fn open_with(path: &Path, options: &FileOptions) -> Result<Replica> {
    let (disk, context) = (options.open(path)?, || {
        format!("could not open {}", path.display())
    });
    if !disk.info().read_only {
        drop_cache(path).with_context(context)?;
    }
    let replica = Replica::open(disk).with_context(context)?;
    Ok(replica.named(path.display()))
}

pub fn inspect(path: &Path) -> Result<Replica> {
    match open_with(path, &options().read_only(true)) {
        Err(error) if is_busy(&error) => bail!(
            "{} is open in another program. If that is its node, give the path or the `--control` \
             that the node was given",
            path.display()
        ),
        outcome => outcome,
    }
}

fn is_busy(error: &anyhow::Error) -> bool {
    (error.downcast_ref::<block::Error>()).is_some_and(|it| it.kind() == ErrorKind::Busy)
}

/// `mirror status` holds a stopped copy's lock for a moment.
fn open_when_free(path: &Path, options: &FileOptions) -> Result<Replica> {
    let deadline = rmi::now() + Duration::from_secs(2);
    loop {
        match open_with(path, options) {
            Err(error) if is_busy(&error) && rmi::now() < deadline => {
                rmi::sleep(Duration::from_millis(5));
            }
            outcome => return outcome,
        }
    }
}

/// After a failed sync, the page cache keeps data that is not on the disk and never will be.
fn drop_cache(path: &Path) -> std::io::Result<()> {
    rmi::fs::File::open(path)?.sync_data()?;
    let file = File::open(path)?;
    let dropped = rmi::spawn_blocking(move || fadvise(file, 0, None, Advice::DontNeed)).join();
    Ok(dropped.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?)
}

/// A file of format 1 grows, to make room for its checksums.
pub fn open(path: &Path, direct: bool) -> Result<Replica> {
    let options = options().direct(direct);
    let replica = open_when_free(path, &options)?;
    let Some(size) = replica.room_needed() else {
        return Ok(replica);
    };
    if !path.is_file() {
        let path = path.display();
        tracing::warn!("{path} has no room for checksums, which need a disk of {size} bytes");
        return Ok(replica);
    }
    grow(path, size)?;
    drop(replica);
    open_when_free(path, &options)
}
