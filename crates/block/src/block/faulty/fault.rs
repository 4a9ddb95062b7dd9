//! Faults, and the requests that they strike.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;

use crate::block::ErrorKind;

/// A kind of request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is named for its method")]
pub enum Operation {
    Read,
    Write,
    Flush,
    Discard,
    WriteZeroes,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Effect {
    Error(ErrorKind),
    Delay(Duration),
    Corruption,
    PowerCut,
    Ignored,
    Misdirection,
    LostCache,
    Rot,
}

/// Something for a [`FaultyDevice`](super::FaultyDevice) to do to requests. It strikes every one
/// that it applies to, unless it is narrowed. No method parks.
#[derive(Clone, Debug)]
#[must_use = "a fault does nothing until it is injected"]
pub struct Fault {
    effect: Effect,
    operations: Option<Vec<Operation>>,
    bytes: Option<Range<u64>>,
    spared: u64,
    strikes: u64,
    probability: f64,
}

impl Fault {
    fn new(effect: Effect) -> Self {
        Self {
            effect,
            operations: None,
            bytes: None,
            spared: 0,
            strikes: u64::MAX,
            probability: 1.0,
        }
    }

    /// The request fails with `kind`, and changes nothing.
    pub fn error(kind: ErrorKind) -> Self {
        Self::new(Effect::Error(kind))
    }

    /// The request first parks for `time`, and unless it is a flush, fails if it is cancelled.
    pub fn delay(time: Duration) -> Self {
        Self::new(Effect::Delay(time))
    }

    /// One bit flips, silently: in what a read returns, or in what a write stores.
    pub fn corruption() -> Self {
        Self::new(Effect::Corruption)
    }

    /// A bit of the medium flips under a read, which returns it. It stays so until it is written again.
    /// The cache is written back first, and the medium must be writable.
    pub fn rot() -> Self {
        Self::new(Effect::Rot)
    }

    /// A change or a flush succeeds and does nothing. For a write, that is a lost write.
    pub fn ignored() -> Self {
        Self::new(Effect::Ignored)
    }

    /// A write succeeds, and lands at another place.
    pub fn misdirection() -> Self {
        Self::new(Effect::Misdirection)
    }

    /// A flush fails with `Io`, and each change that was not yet durable is lost, kept or torn. Later flushes
    /// succeed, as they do on Linux after a failed `fsync`.
    pub fn lost_cache() -> Self {
        Self::new(Effect::LostCache)
    }

    /// The power is cut during the request, which fails. This strikes once by default.
    pub fn power_cut() -> Self {
        Self::new(Effect::PowerCut).times(1)
    }

    /// Strikes only these kinds of request.
    pub fn on(mut self, operations: impl IntoIterator<Item = Operation>) -> Self {
        self.operations = Some(operations.into_iter().collect());
        self
    }

    /// Strikes only requests that touch these bytes, and so no flush.
    pub fn within(mut self, bytes: Range<u64>) -> Self {
        self.bytes = Some(bytes);
        self
    }

    /// Spares the first `requests` that it could strike.
    pub fn after(mut self, requests: u64) -> Self {
        self.spared = requests;
        self
    }

    /// Strikes at most `times` times.
    pub fn times(mut self, times: u64) -> Self {
        self.strikes = times;
        self
    }

    /// Strikes each request with this probability.
    ///
    /// # Panics
    /// Unless it is from 0 to 1.
    #[track_caller]
    pub fn probability(mut self, probability: f64) -> Self {
        let is_valid = (0.0..=1.0).contains(&probability);
        assert!(is_valid, "a probability is from 0 to 1, not {probability}");
        self.probability = probability;
        self
    }

    /// Counts a request. If the fault strikes it, returns what to do, and to which of its bytes.
    pub(super) fn strike(
        &mut self,
        operation: Operation,
        request: &Range<u64>,
        rng: &mut Rng,
    ) -> Option<(Effect, Range<u64>)> {
        let bytes = self.bytes.as_ref().unwrap_or(request);
        let touched = bytes.start.max(request.start)..bytes.end.min(request.end);
        let applies = match self.effect {
            Effect::Error(_) | Effect::Delay(_) | Effect::PowerCut => true,
            Effect::Corruption => {
                matches!(operation, Operation::Read | Operation::Write) && !touched.is_empty()
            }
            Effect::Rot => operation == Operation::Read && !touched.is_empty(),
            Effect::Misdirection => operation == Operation::Write && !touched.is_empty(),
            Effect::Ignored => operation != Operation::Read,
            Effect::LostCache => operation == Operation::Flush,
        };
        let could_strike = self
            .operations
            .as_ref()
            .is_none_or(|of| of.contains(&operation))
            && (self.bytes.is_none() || !touched.is_empty())
            && applies;
        if !could_strike || self.strikes == 0 {
            return None;
        }
        if self.spared > 0 {
            self.spared -= 1;
            return None;
        }
        (rng.f64() < self.probability).then(|| {
            self.strikes -= 1;
            (self.effect, touched)
        })
    }
}
