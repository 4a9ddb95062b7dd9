//! Taking groups off the cores that are full.

use super::layout::Layout;

/// A group with less load than this has nothing to gain from a move.
const DORMANT: f64 = 0.05;

impl Layout<'_> {
    pub(super) fn spread(&mut self) {
        let mut full =
            Vec::from_iter((0..self.cores.len()).filter(|&it| self.cores[it].is_pressed));
        full.sort_by(|&a, &b| self.cores[b].load.total_cmp(&self.cores[a].load));
        let mut leavers = Vec::from_iter(full.into_iter().map(|it| (it, self.leavers(it))));
        self.deal_out(&mut leavers);
        for (from, groups) in leavers {
            for position in groups.into_iter().rev() {
                self.shed(position, from);
            }
        }
    }

    fn is_saturated(&self, reactor: usize) -> bool {
        // No reading quite reaches 100.
        self.cores[reactor].busy_percent() > self.limits.busy - 0.5
    }

    /// The groups that may leave a full core, the lightest first. Its heaviest stays, unless that is
    /// alone with work that cannot move. It flees only once, since that work may be following it.
    fn leavers(&self, reactor: usize) -> Vec<usize> {
        let (core, groups) = (&self.cores[reactor], &self.groups);
        let is_active = |&it: &usize| groups[it].can_move() && groups[it].load >= DORMANT;
        let mut active = Vec::from_iter(core.groups.iter().copied().filter(is_active));
        active.sort_by(|&a, &b| groups[a].load.total_cmp(&groups[b].load));
        match active[..] {
            [only]
                if core.load - groups[only].load >= self.limits.load.max(1.0)
                    && !groups[only].history.has_fled => {}
            _ => drop(active.pop()),
        }
        active
    }

    /// On a saturated core, loads say nothing of what groups want. So they are dealt out evenly to
    /// the free cores, and gathered later if that was too many.
    fn deal_out(&mut self, leavers: &mut [(usize, Vec<usize>)]) {
        let mut dealt =
            Vec::from_iter((0..self.cores.len()).map(|it| self.is_free(it).then_some(0)));
        let mut has_dealt = true;
        while std::mem::take(&mut has_dealt) {
            for (from, groups) in leavers.iter_mut() {
                if !self.is_saturated(*from) {
                    continue;
                }
                let best_for = |position: usize| {
                    let allowed = self.groups[position].facts.reactors.iter().copied();
                    allowed
                        .filter(|&to| dealt[to].is_some_and(|count| count < groups.len()))
                        .min_by_key(|&to| (dealt[to], self.preference(position, to)))
                };
                let found = (0..groups.len())
                    .rev()
                    .find_map(|at| Some((at, best_for(groups[at])?)));
                if let Some((at, to)) = found {
                    self.send(groups.remove(at), to);
                    self.cores[to].is_pressed = true;
                    dealt[to] = dealt[to].map(|count| count + 1);
                    has_dealt = true;
                }
            }
        }
    }

    /// Moves a group to where its measured load fits, while its core is over the limit. Failing
    /// that, a saturated core levels with one that is clearly less busy.
    fn shed(&mut self, position: usize, from: usize) {
        let (group, source) = (&self.groups[position], self.cores[from].load);
        if source <= self.limits.core {
            return;
        }
        let after = |to: usize| self.cores[to].load + group.load;
        let others = || {
            let allowed = group.facts.reactors.iter().copied();
            allowed.filter(|&to| !self.cores[to].is_pressed)
        };
        let margin = self.limits.core - self.limits.comfortable();
        let fitting = others().filter(|&to| after(to) <= self.limits.core || self.is_free(to));
        let to = fitting
            .min_by_key(|&to| self.preference(position, to))
            .or_else(|| {
                let lightest = others().min_by(|&a, &b| after(a).total_cmp(&after(b)));
                lightest.filter(|&to| self.is_saturated(from) && after(to) + margin < source)
            });
        if let Some(to) = to {
            self.send(position, to);
        }
    }

    fn send(&mut self, position: usize, to: usize) {
        let from = self.groups[position].reactor;
        let is_active = |&it: &usize| self.groups[it].can_move() && self.groups[it].load >= DORMANT;
        let is_alone = self.cores[from]
            .groups
            .iter()
            .copied()
            .filter(is_active)
            .count()
            == 1;
        let history = &mut *self.groups[position].history;
        history.has_fled = is_alone;
        history.note_spread();
        self.relocate(position, to);
    }
}
