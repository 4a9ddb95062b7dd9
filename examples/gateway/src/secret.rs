//! Volumes' keys and hosts' secrets. No message here ever quotes a file's contents.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use hkdf::Hkdf;
use rmi::block::DeviceId;
use rmi::spdk::accel::XtsKey;
use sha2::Sha256;
use zeroize::Zeroizing;

use crate::{blocking, private_file};

/// What a key file holds. Each volume derives a key of its own, so one file can serve many.
pub struct Secret(Zeroizing<Vec<u8>>);

impl Secret {
    /// Reads 64 to 256 hexadecimal digits from a file that only its owner can read. Parks.
    pub fn read(path: &Path) -> Result<Self> {
        read_with(path, "key", |digits| {
            let mut secret = Zeroizing::new(vec![0; digits.len() / 2]);
            ensure!(
                (64..=256).contains(&digits.len())
                    && hex::decode_to_slice(&*digits, &mut secret).is_ok(),
                "it must hold 64 to 256 hexadecimal digits, in pairs, as from `openssl rand -hex 32`"
            );
            Ok(Self(secret))
        })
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

/// What a host proves that it knows, by NVMe's DH-HMAC-CHAP.
pub struct HostSecret(Zeroizing<Vec<u8>>);

impl HostSecret {
    /// Reads what `nvme gen-dhchap-key` prints from a file that only its owner can read. Parks.
    ///
    /// SPDK would look at it only when the host connects.
    pub fn read(path: &Path) -> Result<Self> {
        read_with(path, "secret", |text| {
            let fields = Vec::from_iter(text.split(|&byte| byte == b':'));
            let [b"DHHC-1", [b'0', b'0'..=b'3'], encoded, b""] = fields[..] else {
                anyhow::bail!(
                    "it must hold one secret `DHHC-1:...:`, as from `nvme gen-dhchap-key`"
                );
            };
            let mut decoded = Zeroizing::new(Vec::with_capacity(2 * encoded.len()));
            let is_whole = BASE64_STANDARD.decode_vec(encoded, &mut decoded).is_ok()
                && decoded
                    .split_last_chunk()
                    .is_some_and(|(secret, checksum)| {
                        [32, 48, 64].contains(&secret.len())
                            && crc32fast::hash(secret) == u32::from_le_bytes(*checksum)
                    });
            ensure!(
                is_whole,
                "its secret is damaged; copy it from the host again"
            );
            Ok(Self(text))
        })
    }

    /// In the form that SPDK takes.
    pub(crate) fn text(&self) -> &[u8] {
        &self.0
    }
}

/// Parses a private file's text, less its white space.
fn read_with<T>(
    path: &Path,
    kind: &str,
    parse: impl FnOnce(Zeroizing<Vec<u8>>) -> Result<T>,
) -> Result<T> {
    // The value is not shown, in case it is the secret itself.
    ensure!(
        path.is_absolute(),
        "a {kind} file must be given as an absolute path"
    );
    blocking(|| private_file::read(path))
        .and_then(|mut text| {
            text.retain(|byte| !byte.is_ascii_whitespace());
            parse(text)
        })
        .with_context(|| format!("could not use the {kind} file {}", path.display()))
}
