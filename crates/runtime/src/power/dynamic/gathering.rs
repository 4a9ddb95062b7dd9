//! Bringing groups together on few cores, the main one first.

use std::cmp::Reverse;

use super::history::CALM;
use super::layout::{Layout, MAIN};

impl Layout<'_> {
    /// Groups only ever move up one fixed order of the cores, so gathering comes to an end.
    pub(super) fn gather(&mut self) {
        let mut order = Vec::from_iter(0..self.cores.len());
        order.sort_by_key(|&it| {
            let facts = self.cores[it].facts;
            (
                it != MAIN,
                facts.physical_core != facts.cpu,
                Reverse(facts.capacity),
                it,
            )
        });
        // What each core has been given in this period, with the threads that may follow.
        let mut followers = vec![0.0; order.len()];
        for (rank, &from) in order.iter().enumerate().rev() {
            for position in self.cores[from].groups.clone() {
                let group = &self.groups[position];
                if group.reactor == group.facts.reactor
                    && group.history.is_settled()
                    && let Some(to) = self.shelter(position, &order[..rank], &followers)
                {
                    let history = &mut *self.groups[position].history;
                    followers[to] += history.weight.peak(CALM) - history.load.peak(CALM);
                    history.note_gathered();
                    self.relocate(position, to);
                }
            }
        }
    }

    /// The first of `better` that is in use and has had room for the group all along. An active group
    /// goes only if all of its core's load could, and never to another node.
    fn shelter(&self, position: usize, better: &[usize], followers: &[f64]) -> Option<usize> {
        let group = &self.groups[position];
        let (periods, node) = (group.history.hold, self.cores[group.reactor].facts.node);
        let is_idle = group.history.load.peak(periods) < self.limits.load;
        let weight = match is_idle {
            true => group.history.weight.peak(periods),
            false => self.peak(group.reactor, periods),
        };
        better.iter().copied().find(|&to| {
            group.facts.reactors.binary_search(&to).is_ok()
                && !self.cores[to].is_pressed
                && (is_idle || self.cores[to].facts.node == node)
                && (to == MAIN || self.has_movable_groups(to) || !self.is_free(to))
                && self.peak(to, periods) + followers[to] + weight <= self.limits.comfortable()
        })
    }
}
