//! The description of exposed memory, which travels in messages.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use smallvec::SmallVec;

use super::{Error, ErrorKind, MOST_PORTS, Result};

const FORMAT: u8 = 1;

/// What peers may do with exposed memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Access {
    /// Only read it.
    Read = 1,
    /// Only write it.
    Write = 2,
    /// Both.
    ReadWrite = 3,
}

impl Access {
    pub(crate) fn allows(self, wanted: Self) -> bool {
        self as u8 & wanted as u8 == wanted as u8
    }
}

/// By the ports of the node that exposed the memory.
pub(crate) type Keys = SmallVec<[u32; 4]>;

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Segment {
    pub(crate) address: u64,
    pub(crate) len: usize,
    pub(crate) keys: Keys,
}

/// Names memory that a node has exposed. Send it to a peer as [`to_bytes`](Self::to_bytes), or
/// with serde.
///
/// Any peer that has it may use it, until the exposure ends or that node restarts. No method parks.
#[derive(Clone, PartialEq, Eq)]
pub struct RemoteBuf {
    pub(crate) incarnation: u64,
    pub(crate) access: Access,
    /// None is empty, and all have as many keys.
    pub(crate) segments: SmallVec<[Segment; 1]>,
}

impl RemoteBuf {
    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.segments.iter().map(|segment| segment.len).sum()
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.segments.is_empty()
    }

    /// What peers may do.
    pub fn access(&self) -> Access {
        self.access
    }

    /// 31 bytes for contiguous memory on one port, and more for each further segment and port.
    pub fn to_bytes(&self) -> Vec<u8> {
        let ports = self
            .segments
            .first()
            .map_or(1, |segment| segment.keys.len());
        let mut bytes = vec![FORMAT, self.access as u8, ports as u8];
        bytes.extend(self.incarnation.to_le_bytes());
        for segment in &self.segments {
            bytes.extend(segment.address.to_le_bytes());
            bytes.extend((segment.len as u64).to_le_bytes());
            bytes.extend(segment.keys.iter().flat_map(|key| key.to_le_bytes()));
        }
        bytes
    }

    /// Undoes [`to_bytes`](Self::to_bytes).
    ///
    /// # Errors
    /// `InvalidInput`, unless `bytes` is the whole of such a value.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Self::parse(bytes).ok_or_else(|| {
            Error::invalid(format!(
                "these {} bytes are not from RemoteBuf::to_bytes",
                bytes.len()
            ))
        })
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let (&[FORMAT, access, ports], bytes) = bytes.split_first_chunk()? else {
            return None;
        };
        let (incarnation, bytes) = bytes.split_first_chunk()?;
        let all = [Access::Read, Access::Write, Access::ReadWrite];
        let access = all.into_iter().find(|&it| it as u8 == access)?;
        let ports = Some(usize::from(ports)).filter(|ports| (1..=MOST_PORTS).contains(ports))?;
        let mut total = 0usize;
        let segments = bytes.chunks(16 + 4 * ports).map(|bytes| {
            let (address, bytes) = bytes.split_first_chunk()?;
            let (len, keys) = bytes.split_first_chunk()?;
            let (address, len) = (u64::from_le_bytes(*address), u64::from_le_bytes(*len));
            address.checked_add(len)?;
            let len = usize::try_from(len).ok().filter(|&len| len > 0)?;
            total = total.checked_add(len)?;
            let keys = Keys::from_iter(
                keys.as_chunks()
                    .0
                    .iter()
                    .map(|key| u32::from_le_bytes(*key)),
            );
            (keys.len() == ports).then_some(Segment { address, len, keys })
        });
        let segments = segments.collect::<Option<_>>()?;
        Some(Self {
            incarnation: u64::from_le_bytes(*incarnation),
            access,
            segments,
        })
    }

    /// Refuses here what the peer's adapter would refuse, since that would break the link.
    pub(crate) fn check(
        &self,
        (incarnation, port): (u64, usize),
        wanted: Access,
        offset: usize,
        len: usize,
    ) -> Result<()> {
        let why = if incarnation != self.incarnation
            || self.segments.iter().any(|it| port >= it.keys.len())
        {
            "the memory was exposed by another node, or before this peer's restart".to_owned()
        } else if !self.access.allows(wanted) {
            format!(
                "the memory is exposed for {:?}, and not for {wanted:?}",
                self.access
            )
        } else if offset.checked_add(len).is_none_or(|end| end > self.len()) {
            format!(
                "{len} bytes at offset {offset} lie outside the {} that are exposed",
                self.len()
            )
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::AccessDenied, why))
    }
}

impl Serialize for RemoteBuf {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.to_bytes().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for RemoteBuf {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_bytes(&Vec::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}

/// Leaves the keys out.
impl fmt::Debug for RemoteBuf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RemoteBuf")
            .field("len", &self.len())
            .field("access", &self.access)
            .finish_non_exhaustive()
    }
}
