//! The screen of `rmi top`.

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout};
use ratatui::style::{Color, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Block, Cell, Padding, Row, Table};

use super::rates::View;

const BAR: usize = 20;

/// A table's border and headings.
const FRAME_LINES: usize = 3;

fn bar(load: f64) -> Cell<'static> {
    let colour = match load {
        ..0.8 => Color::Green,
        ..0.95 => Color::Yellow,
        _ => Color::Red,
    };
    Cell::new("█".repeat((load * BAR as f64).round() as usize)).fg(colour)
}

/// Tables that are too long skip their first `scroll` rows. Returns the most that is of any use.
pub(super) fn draw(frame: &mut Frame, title: &str, view: &View, scroll: usize) -> usize {
    let tables = Vec::from_iter(view.tables.iter().filter(|it| !it.rows.is_empty()));
    let heights = tables
        .iter()
        .map(|it| Constraint::Max((it.rows.len() + FRAME_LINES) as u16));
    let [top, middle, bottom] = Layout::vertical([
        Constraint::Length(1),
        Constraint::Fill(1),
        Constraint::Length(1),
    ])
    .areas(frame.area());
    frame.render_widget(
        Line::from(vec![
            title.bold(),
            "  ".into(),
            view.summary.as_str().into(),
        ]),
        top,
    );
    frame.render_widget(Line::from("q quit   ↑ ↓ scroll").dim(), bottom);
    let mut most_scroll = 0;
    for (position, (table, &area)) in tables
        .iter()
        .zip(&*Layout::vertical(heights).split(middle))
        .enumerate()
    {
        let cell = |(column, text): (usize, &str)| match column {
            0 => Cell::new(text.to_owned()),
            _ => Cell::new(Line::from(text.to_owned()).right_aligned()),
        };
        let hidden = (table.rows.len() + FRAME_LINES).saturating_sub(area.height.into());
        most_scroll = most_scroll.max(hidden);
        let rows = table
            .rows
            .iter()
            .enumerate()
            .skip(scroll.min(hidden))
            .map(|(index, row)| {
                let load = view.loads.get(index).filter(|_| position == 0);
                Row::new(
                    row.iter()
                        .map(String::as_str)
                        .enumerate()
                        .map(cell)
                        .chain(load.copied().map(bar)),
                )
            });
        let widths = table
            .widths()
            .into_iter()
            .map(|it| Constraint::Length(it as u16));
        let headings = Row::new(table.headings.iter().copied().enumerate().map(cell))
            .cyan()
            .bold();
        let spacing = if area.width < 100 { 1 } else { 2 };
        let block = Block::bordered()
            .title(format!(" {} ", table.title))
            .padding(Padding::horizontal(spacing - 1));
        let widget = Table::new(rows, widths.chain([Constraint::Fill(1)]))
            .header(headings)
            .column_spacing(spacing);
        frame.render_widget(widget.block(block), area);
    }
    most_scroll
}
