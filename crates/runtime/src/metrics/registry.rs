//! The metrics of one runtime.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use super::own::Series;
use super::requests::{Party, Requests};
use super::samples::{MetricStats, RequestStats};
use crate::error::Error;

/// It keeps nothing alive.
#[derive(Default)]
pub(crate) struct Registry(Mutex<Entries>);

#[derive(Default)]
struct Entries {
    requests: Vec<Weak<Requests>>,
    /// By name and labels.
    series: BTreeMap<(String, BTreeMap<String, String>), Weak<Series>>,
    /// The number of entries that the last sweep left.
    swept: usize,
}

impl Registry {
    /// Forgets what has been dropped, whenever the entries have doubled.
    fn entries(&self) -> MutexGuard<'_, Entries> {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if all.requests.len() + all.series.len() > 2 * all.swept {
            all.requests.retain(|it| it.strong_count() > 0);
            all.series.retain(|_, it| it.strong_count() > 0);
            all.swept = all.requests.len() + all.series.len();
        }
        all
    }

    pub(super) fn add_requests(&self, requests: &Arc<Requests>) {
        self.entries().requests.push(Arc::downgrade(requests));
    }

    /// Returns the series of that name and those labels, which is `new` unless there is one already.
    pub(super) fn add_series(&self, new: Series) -> Result<Arc<Series>, Error> {
        let (series, name) = (&mut self.entries().series, &new.metric.name);
        let from_first = series.range((name.clone(), BTreeMap::new())..);
        let mut namesakes = from_first.take_while(|((other, _), _)| other == name);
        if let Some(other) = namesakes.find_map(|(_, it)| it.upgrade())
            && (other.kind != new.kind || other.metric.help != new.metric.help)
        {
            let problem = "the name is in use, with another kind, other bounds or another help";
            return Err(new.metric.invalid(problem));
        }
        let slot = series.entry((name.clone(), new.metric.labels.clone()));
        let slot = slot.or_default();
        let series = slot.upgrade().unwrap_or_else(|| Arc::new(new));
        *slot = Arc::downgrade(&series);
        Ok(series)
    }

    /// In the order of their names. Those of one name and protocol are added up.
    pub(crate) fn requests(&self, party: Party) -> Vec<RequestStats> {
        let all = Vec::from_iter(self.entries().requests.iter().filter_map(Weak::upgrade));
        let mut rows = BTreeMap::<_, RequestStats>::new();
        let of_party = all.iter().filter(|it| it.party == party);
        for (position, row) in of_party.flat_map(|it| it.stats().enumerate()) {
            let known = rows.entry((row.name.clone(), row.protocol.clone(), position));
            known.and_modify(|it| it.absorb(&row)).or_insert(row);
        }
        rows.into_values().collect()
    }

    /// In the order of their names.
    pub(crate) fn series(&self) -> Vec<MetricStats> {
        let all = Vec::from_iter(self.entries().series.values().filter_map(Weak::upgrade));
        all.iter().map(|it| it.stats()).collect()
    }
}
