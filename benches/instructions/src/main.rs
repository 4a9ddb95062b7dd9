//! Counts the instructions of each operation in `work`, on one reactor with the default settings.
//!
//! The program runs itself under callgrind at two sizes, and divides the difference, which leaves out
//! its start and its end. With the arguments `WORK COUNT [subscriber]` it does one such run.

mod work;

use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

const SIZES: [u64; 2] = [50 * work::BATCH, 250 * work::BATCH];

fn run(name: &str, count: u64) -> Result<()> {
    let found = work::ALL.into_iter().find(|it| it.0 == name);
    let (_, work) = found.with_context(|| format!("there is no work `{name}`"))?;
    let cpu = rmi::Runtime::new()?.handle().cores()[0];
    let runtime = rmi::Runtime::builder().cores([cpu]).build()?;
    runtime.block_on(|| work(count));
    Ok(())
}

fn instructions(name: &str, count: u64, more: &[&str]) -> Result<u64> {
    let output = Command::new("valgrind")
        .args(["--tool=callgrind", "--fair-sched=yes"])
        .arg("--callgrind-out-file=/dev/null")
        .arg(std::env::current_exe()?)
        .args([name, &count.to_string()])
        .args(more)
        .output()
        .context("could not run valgrind; is it installed?")?;
    let log = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "`{name}` failed:\n{log}");
    let total = log.lines().find_map(|line| line.split_once("Collected :"));
    Ok(total.context("callgrind gave no count")?.1.trim().parse()?)
}

fn each(name: &str, more: &[&str]) -> Result<f64> {
    let [few, many] = SIZES.map(|count| instructions(name, count, more));
    Ok((many? as f64 - few? as f64) / (SIZES[1] - SIZES[0]) as f64)
}

fn print_table() -> Result<()> {
    println!(
        "{:<16}{:>8}{:>20}",
        "instructions", "plain", "with a subscriber"
    );
    for (name, _) in work::ALL {
        let (plain, subscribed) = (each(name, &[])?, each(name, &["subscriber"])?);
        println!("{name:<16}{plain:>8.1}{subscribed:>20.1}");
    }
    Ok(())
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        [] => print_table(),
        [name, count] => run(name, count.parse()?),
        [name, count, "subscriber"] => {
            tracing_subscriber::fmt().init();
            run(name, count.parse()?)
        }
        _ => bail!("usage: rmi-instructions [WORK COUNT [subscriber]]"),
    }
}
