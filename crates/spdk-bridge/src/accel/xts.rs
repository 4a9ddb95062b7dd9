//! AES-XTS.

use std::ffi::CString;

use rmi_block::block::{Error, ErrorKind, Result};
use rmi_io::{Bufs, BufsMut};
use serde_json::{Value, json};

use super::{DONE, NEEDS, check_lengths, request};
use crate::dispatch::{on_a_reactor, on_app_thread};
use crate::{framework, rpc, sys};

/// An AES-XTS key in SPDK's keyring, by its name.
///
/// It stays there until `accel_crypto_key_destroy`, which must not be called while it is in use. As
/// with any of SPDK's keys, the RPC socket shows it, and `save_config` writes it in the clear.
#[derive(Clone, Debug)]
pub struct XtsKey(CString);

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

impl XtsKey {
    /// Adds a key, from two different halves of 16 or 32 bytes each. Parks.
    pub fn create(name: &str, data_key: &[u8], tweak_key: &[u8]) -> Result<Self> {
        let hex = |key: &[u8]| String::from_iter(key.iter().map(|byte| format!("{byte:02x}")));
        let params = json!({ "name": name, "cipher": "AES_XTS", "key": hex(data_key), "key2": hex(tweak_key) });
        rpc::call::<Value>("accel_crypto_key_create", &params)
            .map_err(|error| invalid(error.to_string()))?;
        Self::open(name)
    }

    /// Finds a key that exists, such as one from the configuration file. Parks.
    pub fn open(name: &str) -> Result<Self> {
        let key = CString::new(name).unwrap_or_default();
        // SAFETY: the framework is running, and only reads the name.
        let is_there = || unsafe { !sys::spdk_accel_crypto_key_get(key.as_ptr()).is_null() };
        match on_app_thread(|| framework::check_running().map(|()| is_there()))?? {
            true => Ok(Self(key)),
            false => Err(invalid(format!("there is no key called `{name}`"))),
        }
    }

    /// Encrypts `from` to `into`, in units of `unit` bytes whose numbers start at `first`. Parks.
    ///
    /// A unit has at least 16 bytes. Its tweak is SPDK's: eight zeroes, and then its number in
    /// little-endian order.
    pub fn encrypt(
        &self,
        into: BufsMut<'_>,
        from: Bufs<'_>,
        first: u64,
        unit: usize,
    ) -> Result<()> {
        self.apply(true, into, from, first, unit)
    }

    /// Undoes [`encrypt`](Self::encrypt). Parks.
    pub fn decrypt(
        &self,
        into: BufsMut<'_>,
        from: Bufs<'_>,
        first: u64,
        unit: usize,
    ) -> Result<()> {
        self.apply(false, into, from, first, unit)
    }

    fn apply(
        &self,
        encrypts: bool,
        into: BufsMut<'_>,
        from: Bufs<'_>,
        first: u64,
        unit: usize,
    ) -> Result<()> {
        check_lengths(into.len(), from.len())?;
        if !(16..=1 << 24).contains(&unit) || !from.len().is_multiple_of(unit) {
            let len = from.len();
            return Err(invalid(format!(
                "{len} bytes are not whole units of {unit}, from 16 bytes to 16 MiB"
            )));
        }
        if from.is_empty() {
            return Ok(());
        }
        let start = if encrypts {
            sys::spdk_accel_submit_encrypt
        } else {
            sys::spdk_accel_submit_decrypt
        };
        // A unit that two segments share would be encrypted as two.
        on_a_reactor(|_| {
            NEEDS.lend(from, unit, |from| {
                NEEDS.lend_mut(into, unit, |into| {
                    // SAFETY: the segments are lent until the completion. A missing key is refused.
                    request(&"accel::xts", |channel, argument| unsafe {
                        let key = sys::spdk_accel_crypto_key_get(self.0.as_ptr());
                        let (targets, sources) = (into.len() as u32, from.len() as u32);
                        let (into, from) = (into.as_mut_ptr(), from.as_mut_ptr());
                        start(
                            channel,
                            key,
                            into,
                            targets,
                            from,
                            sources,
                            first,
                            unit as u32,
                            DONE,
                            argument,
                        )
                    })
                })
            })
        })
    }
}
