//! From two readings of a runtime's figures to the tables of `rmi top`.

use indicatif::{BinaryBytes, HumanCount};
use rmi::debug::{IoStats, ReactorStats, Stats};
use rmi_runtime::raw::hosting::printable;

use super::requests;

pub(super) struct Table {
    pub(super) title: &'static str,
    pub(super) headings: &'static [&'static str],
    pub(super) rows: Vec<Vec<String>>,
}

pub(super) struct View {
    pub(super) summary: String,
    /// By reactor, from 0 to 1.
    pub(super) loads: Vec<f64>,
    /// The reactors' is first.
    pub(super) tables: [Table; 5],
}

pub(super) fn delay(seconds: f64) -> String {
    match seconds {
        ..1e-3 => format!("{:.0} µs", seconds * 1e6),
        ..1.0 => format!("{:.1} ms", seconds * 1e3),
        _ => format!("{seconds:.1} s"),
    }
}

impl View {
    pub(super) fn new(before: &Stats, now: &Stats) -> Self {
        let seconds = (now.uptime_seconds - before.uptime_seconds).max(1e-6);
        let share = |now: f64, before: f64| ((now - before) / seconds).clamp(0.0, 1.0);
        let percent = |now, before| format!("{:.0}%", 100.0 * share(now, before));
        let rate =
            |now: u64, before: u64| (now.saturating_sub(before) as f64 / seconds).round() as u64;
        let count = |now, before| HumanCount(rate(now, before)).to_string();
        let pairs = || now.reactors.iter().zip(&before.reactors);

        let reactor = |(index, (it, was)): (usize, (&ReactorStats, &ReactorStats))| {
            vec![
                index.to_string(),
                it.cpu.to_string(),
                percent(it.busy_seconds, was.busy_seconds),
                percent(it.sleep_seconds, was.sleep_seconds),
                if it.is_asleep { "asleep" } else { "awake" }.to_owned(),
                delay(it.run_queue_delay_seconds),
                HumanCount(it.threads as u64).to_string(),
                HumanCount(it.waiting_tasks as u64).to_string(),
                count(it.tasks_finished, was.tasks_finished),
                count(it.tasks_moved, was.tasks_moved),
                count(it.lane_overflows, was.lane_overflows),
            ]
        };
        let kinds = now.reactors.iter().take(1).flat_map(|it| &it.io);
        let io = kinds.map(|IoStats { kind, .. }| {
            let total = |stats: &Stats, figure: fn(&IoStats) -> u64| {
                let all = stats.reactors.iter().flat_map(|it| &it.io);
                all.filter(|it| it.kind == *kind).map(figure).sum()
            };
            let of = |figure| rate(total(now, figure), total(before, figure));
            vec![
                printable(kind),
                HumanCount(of(|it| it.reads)).to_string(),
                BinaryBytes(of(|it| it.read_bytes)).to_string(),
                HumanCount(of(|it| it.writes)).to_string(),
                BinaryBytes(of(|it| it.written_bytes)).to_string(),
            ]
        });
        let groups = now.groups.iter().map(|it| {
            let was = before
                .groups
                .iter()
                .find(|was| was.id == it.id)
                .cloned()
                .unwrap_or_default();
            vec![
                printable(&it.name),
                it.reactor.to_string(),
                percent(it.busy_seconds, was.busy_seconds),
                count(it.polls, was.polls),
                it.moves.to_string(),
            ]
        });
        let threads: usize = now.reactors.iter().map(|it| it.threads).sum();
        let [threads, most, reserved] =
            [threads, now.max_threads, now.reserved_threads].map(|it| HumanCount(it as u64));
        let table = |title, headings, rows| Table {
            title,
            headings,
            rows,
        };
        Self {
            summary: format!(
                "up {:.0} s; pool: {threads} of {most} threads, {reserved} reserved",
                now.uptime_seconds
            ),
            loads: pairs()
                .map(|(it, was)| share(it.busy_seconds, was.busy_seconds))
                .collect(),
            tables: [
                table(
                    "Reactors",
                    &[
                        "#",
                        "CPU",
                        "load",
                        "sleep",
                        "mode",
                        "delay",
                        "threads",
                        "waiting",
                        "tasks/s",
                        "moved/s",
                        "overflows/s",
                    ],
                    pairs().enumerate().map(reactor).collect(),
                ),
                requests::table("Disks", &before.disks, &now.disks, seconds),
                requests::table("Peers", &before.peers, &now.peers, seconds),
                table(
                    "I/O",
                    &["kind", "reads/s", "read/s", "writes/s", "written/s"],
                    io.collect(),
                ),
                table(
                    "Poll groups",
                    &["name", "reactor", "load", "polls/s", "moves"],
                    groups.collect(),
                ),
            ],
        }
    }
}

impl Table {
    /// Of each column, in characters.
    pub(super) fn widths(&self) -> Vec<usize> {
        const WIDEST: usize = 40;
        let width = |(column, heading): (usize, &&str)| {
            let cells = self.rows.iter().map(|row| row[column].chars().count());
            cells.fold(heading.len(), usize::max).min(WIDEST)
        };
        self.headings.iter().enumerate().map(width).collect()
    }
}

impl std::fmt::Display for View {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.summary)?;
        for table in self.tables.iter().filter(|it| !it.rows.is_empty()) {
            let (widths, headings) = (
                table.widths(),
                Vec::from_iter(table.headings.iter().map(|&it| it.to_owned())),
            );
            write!(f, "\n\n{}", table.title)?;
            for row in [&headings].into_iter().chain(&table.rows) {
                write!(f, "\n  {:1$}", row[0], widths[0])?;
                row.iter()
                    .zip(&widths)
                    .skip(1)
                    .try_for_each(|(cell, &width)| write!(f, "  {cell:>width$}"))?;
            }
        }
        Ok(())
    }
}
