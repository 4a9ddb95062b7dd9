//! AES-XTS.

use std::ffi::CString;
use std::{fmt, ptr};

use rmi_block::block::{DeviceId, Error, ErrorKind, Result};
use rmi_io::{Bufs, BufsMut};

use super::{DONE, NEEDS, check_lengths, request};
use crate::dispatch::{on_a_reactor, on_app_thread, send};
use crate::log::Mark;
use crate::{framework, sys};

/// An AES-XTS key. It is not in SPDK's keyring, so no RPC method shows, saves or destroys it.
/// Dropping it never parks.
pub struct XtsKey(Option<Box<Key>>);

struct Key {
    raw: sys::spdk_accel_crypto_key,
    /// What `raw` points to.
    halves: [Vec<u8>; 2],
}

// SAFETY: SPDK shares a key between its threads, and only reads it.
unsafe impl Send for Key {}
// SAFETY: nothing writes a key between its making and its drop.
unsafe impl Sync for Key {}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

fn wipe(secret: &mut [u8]) {
    // SAFETY: the slice has this many bytes.
    unsafe { libc::explicit_bzero(secret.as_mut_ptr().cast(), secret.len()) };
}

impl Key {
    /// Has the framework check the key and choose its module, and makes a private twin of that.
    ///
    /// # Safety
    /// The caller is the app thread, and the framework is running.
    unsafe fn new(halves: [Vec<u8>; 2]) -> Option<Box<Self>> {
        let digit = |nibble: u8| b"0123456789abcdef"[usize::from(nibble & 15)];
        let hex = |half: &Vec<u8>| {
            Vec::from_iter(
                half.iter()
                    .flat_map(|&it| [digit(it >> 4), digit(it)])
                    .chain([0]),
            )
        };
        let (mut hexes, name) = (
            halves.each_ref().map(hex),
            CString::new(DeviceId::random().to_string()).ok()?,
        );
        let mut key = Box::new(Self {
            raw: Default::default(),
            halves,
        });
        let params = sys::spdk_accel_crypto_key_create_param {
            cipher: c"AES_XTS".as_ptr().cast_mut(),
            hex_key: hexes[0].as_mut_ptr().cast(),
            hex_key2: hexes[1].as_mut_ptr().cast(),
            tweak_mode: ptr::null_mut(),
            key_name: name.as_ptr().cast_mut(),
        };
        // SAFETY: SPDK copies the strings. The twin keeps no pointer into the original.
        unsafe {
            sys::spdk_accel_crypto_key_create(&params);
            hexes.iter_mut().for_each(|hex| wipe(hex));
            let original = ptr::NonNull::new(sys::spdk_accel_crypto_key_get(name.as_ptr()))?;
            key.raw = sys::spdk_accel_crypto_key {
                priv_: ptr::null_mut(),
                key: key.halves[0].as_mut_ptr().cast(),
                key2: key.halves[1].as_mut_ptr().cast(),
                param: Default::default(),
                link: Default::default(),
                ..original.read()
            };
            sys::spdk_accel_crypto_key_destroy(original.as_ptr());
            ((*key.raw.module_if).crypto_key_init?(&mut key.raw) == 0).then_some(key)
        }
    }
}

impl Drop for Key {
    fn drop(&mut self) {
        self.halves.iter_mut().for_each(|half| wipe(half));
    }
}

impl XtsKey {
    /// A key from two different halves of 16 or 32 bytes each. Parks.
    #[track_caller]
    pub fn new(data_key: &[u8], tweak_key: &[u8]) -> Result<Self> {
        let (halves, mark) = ([data_key.to_vec(), tweak_key.to_vec()], Mark::now());
        // SAFETY: this is the app thread.
        let key =
            on_app_thread(|| framework::check_running().map(|()| unsafe { Key::new(halves) }))??;
        let refused =
            || invalid(mark.explain("an XTS key is two different halves of 16 or 32 bytes"));
        Ok(Self(Some(key.ok_or_else(refused)?)))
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
        let Some(key) = self.0.as_deref().filter(|_| !from.is_empty()) else {
            return Ok(());
        };
        let start = if encrypts {
            sys::spdk_accel_submit_encrypt
        } else {
            sys::spdk_accel_submit_decrypt
        };
        // A unit that two segments share would be encrypted as two.
        on_a_reactor(move |_| {
            NEEDS.lend(from, unit, |from| {
                NEEDS.lend_mut(into, unit, |into| {
                    // SAFETY: the key and the segments are lent until the completion.
                    request(&"accel::xts", |channel, argument| unsafe {
                        let (key, unit) = ((&raw const key.raw).cast_mut(), unit as u32);
                        let (targets, sources) = (into.len() as u32, from.len() as u32);
                        let (into, from) = (into.as_mut_ptr(), from.as_mut_ptr());
                        start(
                            channel, key, into, targets, from, sources, first, unit, DONE, argument,
                        )
                    })
                })
            })
        })
    }
}

impl Drop for XtsKey {
    fn drop(&mut self) {
        let key = self.0.take();
        // SAFETY: this is the app thread, the module is running, and nothing uses the key.
        let release = move || unsafe {
            if let (Some(mut key), Ok(())) = (key, framework::check_running())
                && let Some(release) = (*key.raw.module_if).crypto_key_deinit
            {
                release(&mut key.raw);
            }
        };
        drop(send(0, release));
    }
}

impl fmt::Debug for XtsKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("XtsKey")
    }
}
