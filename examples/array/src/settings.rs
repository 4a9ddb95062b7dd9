//! What may differ between nodes, and between their starts.

use std::num::NonZeroU64;
use std::time::Duration;

/// How a node finds the others, how long it waits, and what it may use.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Where each node of the pool listens, in the order of their numbers.
    pub nodes: Vec<String>,
    /// A node is lost after this much silence.
    pub timeout: Duration,
    /// How long a request waits for an owner.
    pub patience: Duration,
    /// The bytes that the owner may use for metadata.
    pub memory: usize,
    /// The most bytes a second that a rebuild or a scrub reads from each node.
    pub repair_rate: NonZeroU64,
}

impl Settings {
    /// A timeout of 5 seconds, a patience of 30, 256 MiB of memory, and repairs at 50 MiB a second.
    pub fn new(nodes: impl IntoIterator<Item = impl ToString>) -> Self {
        Self {
            nodes: nodes.into_iter().map(|it| it.to_string()).collect(),
            timeout: Duration::from_secs(5),
            patience: Duration::from_secs(30),
            memory: 256 << 20,
            repair_rate: NonZeroU64::new(50 << 20).expect("it is not 0"),
        }
    }

    /// The time between heartbeats.
    pub(crate) fn beat(&self) -> Duration {
        (self.timeout / 5).min(Duration::from_millis(250))
    }
}
