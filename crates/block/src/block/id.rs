//! A device's identity.

use std::fmt;
use std::str::FromStr;

use rmi_runtime::raw::simulation::{is_simulated, random_below};
use uuid::Uuid;

use super::{Error, ErrorKind};

/// Ids that are made from names depend on this, so it can never change.
const NAMESPACE: Uuid = Uuid::from_u128(0x6f0c_52d1_3b7e_4a49_9d15_c8e2_70a4_b3f6);

/// A UUID by which clients recognise a device, also after a restart. It displays and parses in
/// the usual form. No method parks.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DeviceId(Uuid);

impl DeviceId {
    /// A new id, for data that is new. In a simulation it follows from the seed.
    pub fn random() -> Self {
        if is_simulated() {
            let bytes = std::array::from_fn(|_| random_below(256) as u8);
            return Self(uuid::Builder::from_random_bytes(bytes).into_uuid());
        }
        Self(Uuid::new_v4())
    }

    /// The id for a name, which is the same on every machine and in every release.
    pub fn from_name(name: impl AsRef<[u8]>) -> Self {
        Self(Uuid::new_v5(&NAMESPACE, name.as_ref()))
    }

    /// The id of a device that is made from this one, such as a partition or an encrypted view.
    #[must_use]
    pub fn derive(self, name: impl AsRef<[u8]>) -> Self {
        Self(Uuid::new_v5(&self.0, name.as_ref()))
    }

    /// The id with these bytes.
    pub const fn from_bytes(bytes: [u8; 16]) -> Self {
        Self(Uuid::from_bytes(bytes))
    }

    /// The id's bytes, in the order in which they are displayed.
    pub const fn to_bytes(self) -> [u8; 16] {
        self.0.into_bytes()
    }
}

impl FromStr for DeviceId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Uuid::parse_str(text).map(Self).map_err(|error| {
            Error::new(
                ErrorKind::InvalidInput,
                format!("`{text}` is not a UUID: {error}"),
            )
        })
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DeviceId({self})")
    }
}
