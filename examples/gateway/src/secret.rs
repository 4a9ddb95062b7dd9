//! Key files, and the keys that come from them. No message here ever quotes a file's contents.

use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use hkdf::Hkdf;
use rmi::block::DeviceId;
use rmi::spdk::accel::XtsKey;
use sha2::Sha256;
use zeroize::Zeroizing;

const LONGEST_FILE: usize = 1024;

/// What a key file holds. Each volume derives a key of its own, so one file can serve many.
pub struct Secret(Zeroizing<Vec<u8>>);

impl Secret {
    /// Reads 64 to 256 hexadecimal digits from a file that only its owner can read. Parks.
    pub fn read(path: &Path) -> Result<Self> {
        // The value is not shown, in case it is the key itself.
        ensure!(
            path.is_absolute(),
            "`key_file` must be the absolute path of a file"
        );
        let secret = rmi::scope(|s| s.spawn_blocking(|| Self::read_blocking(path)).join());
        let secret = secret.ok().context("the gateway is stopping")?;
        secret.with_context(|| format!("could not use the key file {}", path.display()))
    }

    fn read_blocking(path: &Path) -> Result<Self> {
        ensure!(path.metadata()?.is_file(), "it is not a regular file");
        let file = std::fs::File::open(path)?;
        let mode = file.metadata()?.permissions().mode() & 0o777;
        ensure!(
            mode & 0o077 == 0,
            "its mode is {mode:o}, which lets others in; `chmod 600` it"
        );

        let mut text = Zeroizing::new(Vec::with_capacity(2 * LONGEST_FILE));
        file.take(LONGEST_FILE as u64 + 1).read_to_end(&mut text)?;
        let is_short = text.len() <= LONGEST_FILE;
        text.retain(|byte| !byte.is_ascii_whitespace());
        let digits = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text);
        let mut secret = Zeroizing::new(vec![0; digits.len() / 2]);
        ensure!(
            is_short
                && (64..=256).contains(&digits.len())
                && hex::decode_to_slice(digits, &mut secret).is_ok(),
            "it must hold 64 to 256 hexadecimal digits, in pairs, as from `openssl rand -hex 32`"
        );
        Ok(Self(secret))
    }

    /// The AES-256-XTS key of a volume. Parks.
    pub fn key(&self, volume: DeviceId) -> Result<XtsKey> {
        let halves = self.derive::<64>(volume, "rmi gateway key");
        Ok(XtsKey::new(&halves[..32], &halves[32..])?)
    }

    /// Tells a wrong secret from the right one, and gives nothing of the key away.
    pub(crate) fn fingerprint(&self, volume: DeviceId) -> [u8; 32] {
        *self.derive(volume, "rmi gateway fingerprint")
    }

    fn derive<const N: usize>(&self, volume: DeviceId, purpose: &str) -> Zeroizing<[u8; N]> {
        let mut bytes = Zeroizing::new([0; N]);
        let source = Hkdf::<Sha256>::new(Some(&volume.to_bytes()), &self.0);
        source
            .expand(purpose.as_bytes(), &mut *bytes)
            .expect("HKDF gives up to 8,160 bytes");
        bytes
    }
}
