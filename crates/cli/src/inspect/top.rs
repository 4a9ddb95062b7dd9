//! `rmi top`.

use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use clap::Args;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, KeyCode, KeyModifiers};
use rmi::debug::Stats;
use rmi_runtime::raw::hosting::printable;

use super::rates::View;
use super::{Process, ask, screen};
use crate::Failure;

#[derive(Args)]
#[command(after_help = "\
Where the output is not a terminal, it prints the tables once.

Examples:
  rmi top
  rmi top 4242 --prometheus >/var/lib/node_exporter/rmi.prom")]
pub struct Options {
    #[command(flatten)]
    process: Process,
    /// The time between readings
    #[arg(short, long, value_name = "SECONDS", default_value = "1", value_parser = crate::bench::seconds)]
    interval: Duration,
    /// Print the totals as one JSON object
    #[arg(long)]
    json: bool,
    /// Print the totals in Prometheus' text format
    #[arg(long, conflicts_with = "json")]
    prometheus: bool,
}

pub fn run(options: &Options) -> Result<(), Failure> {
    let socket = options.process.socket()?;
    let (first, mut stdout) = (ask::<Stats>(&socket, "stats")?, io::stdout());
    if options.json {
        Ok(writeln!(
            stdout,
            "{}",
            serde_json::to_string(&first).map_err(io::Error::from)?
        )?)
    } else if options.prometheus {
        Ok(write!(stdout, "{}", first.to_prometheus())?)
    } else if stdout.is_terminal() {
        let outcome = watch(&mut ratatui::try_init()?, &socket, first, options.interval);
        ratatui::restore();
        outcome
    } else {
        std::thread::sleep(options.interval);
        Ok(writeln!(
            stdout,
            "{}",
            View::new(&first, &ask(&socket, "stats")?)
        )?)
    }
}

fn watch(
    terminal: &mut DefaultTerminal,
    socket: &Path,
    mut last: Stats,
    interval: Duration,
) -> Result<(), Failure> {
    let title = format!(
        "rmi {}",
        printable(&socket.file_stem().unwrap_or_default().to_string_lossy())
    );
    let (mut view, mut scroll) = (View::new(&last, &last), 0);
    // The first rates come soon.
    let (mut read_at, mut pause) = (Instant::now(), interval.min(Duration::from_millis(200)));
    loop {
        terminal.draw(|frame| scroll = screen::draw(frame, &title, &view, scroll).min(scroll))?;
        if !event::poll(
            pause
                .saturating_sub(read_at.elapsed())
                .min(Duration::from_secs(60)),
        )? {
            let now = ask(socket, "stats")?;
            (view, last, read_at, pause) = (View::new(&last, &now), now, Instant::now(), interval);
        } else if let Some(key) = event::read()?.as_key_press_event() {
            match key.code {
                KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
                KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => {
                    return Ok(());
                }
                KeyCode::Down => scroll += 1,
                KeyCode::Up => scroll = scroll.saturating_sub(1),
                KeyCode::PageDown => scroll += 10,
                KeyCode::PageUp => scroll = scroll.saturating_sub(10),
                _ => {}
            }
        }
    }
}
