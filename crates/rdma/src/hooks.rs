//! The only name that a layer may take from a later one. It stores it, and never looks inside.

/// An error may say whose messages were lost.
pub(crate) type Peer = crate::shared::Peer;
