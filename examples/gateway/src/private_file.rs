//! Reading a file that holds a secret. No message here ever quotes a file's contents.

use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Result, ensure};
use zeroize::Zeroizing;

pub const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

const LONGEST: u64 = 1 << 20;

/// The text of a file that only its owner can use, without a byte-order mark. Blocks.
pub fn read(path: &Path) -> Result<Zeroizing<Vec<u8>>> {
    ensure!(path.metadata()?.is_file(), "it is not a regular file");
    let file = std::fs::File::open(path)?;
    let metadata = file.metadata()?;
    let (mode, len) = (metadata.permissions().mode() & 0o777, metadata.len());
    ensure!(
        mode & 0o077 == 0,
        "its mode is {mode:o}, which lets others in; `chmod 600` it"
    );
    ensure!(len <= LONGEST, "it has {len} bytes, too many for a key");

    // A vector that grew would leave copies behind.
    let mut text = Zeroizing::new(Vec::with_capacity(len as usize + 64));
    file.take(LONGEST).read_to_end(&mut text)?;
    if text.starts_with(BYTE_ORDER_MARK) {
        text.drain(..BYTE_ORDER_MARK.len());
    }
    Ok(text)
}
