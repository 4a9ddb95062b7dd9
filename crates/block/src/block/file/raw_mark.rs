//! The lasting record that a header in a disk is its user's data. These calls block.
//!
//! A mark lists fingerprints, one to a line. It is an extended attribute of the file. Devices and
//! some file systems have none, so it is then a file in the user's state folder, named by the id.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::{env, str};

use rustix::fs::XattrFlags;

use crate::block::DeviceId;

const ATTRIBUTE: &str = "user.rmi.raw";

fn folder() -> PathBuf {
    let path_in = |name| {
        env::var_os(name)
            .map(PathBuf::from)
            .filter(|path| path.is_absolute())
    };
    let state = path_in("XDG_STATE_HOME").or_else(|| Some(path_in("HOME")?.join(".local/state")));
    state.unwrap_or_else(|| "/var/lib".into()).join("rmi/raw")
}

/// A mark that cannot be read vouches for nothing.
pub(super) fn load(file: BorrowedFd<'_>, id: DeviceId) -> Vec<DeviceId> {
    let mut attribute = [0; 512];
    let len = rustix::fs::fgetxattr(file, ATTRIBUTE, &mut attribute).unwrap_or(0);
    let attribute = str::from_utf8(&attribute[..len]).unwrap_or_default();
    let apart = fs::read_to_string(folder().join(id.to_string())).unwrap_or_default();
    let lines = attribute.lines().chain(apart.lines());
    lines.filter_map(|line| line.parse().ok()).collect()
}

/// Replaces the mark. It is durable once `file` has been synced with its metadata.
pub(super) fn store(file: BorrowedFd<'_>, id: DeviceId, prints: &[DeviceId]) -> io::Result<()> {
    let text = String::from_iter(prints.iter().map(|print| format!("{print}\n")));
    if rustix::fs::fsetxattr(file, ATTRIBUTE, text.as_bytes(), XattrFlags::empty()).is_ok() {
        return Ok(());
    }
    let path = folder().join(id.to_string());
    replace(&path, &text)
        .map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))
}

fn replace(path: &Path, text: &str) -> io::Result<()> {
    let folders = || path.ancestors().skip(1);
    let missing = folders().take_while(|folder| !folder.exists()).count();
    let mut builder = DirBuilder::new();
    let builder = builder.recursive(true).mode(0o700);
    folders().take(1).try_for_each(|it| builder.create(it))?;
    // The disk's lock keeps other writers off this name.
    let draft = path.with_extension("new");
    let mut file = File::create(&draft)?;
    file.write_all(text.as_bytes())?;
    file.sync_all()?;
    fs::rename(draft, path)?;
    let mut changed = folders().take(missing + 1);
    changed.try_for_each(|folder| File::open(folder)?.sync_all())
}
