//! `rmi campaign`, with this test program as its command.

use std::io::Write;
use std::process::Command;
use std::{env, fs};

use rmi::sim::Simulation;

const SUBJECT: &str = "a_simulation_that_notes_a_number_for_each_seed";

fn number() -> u64 {
    rmi::sim::random(0..u64::MAX)
}

fn number_of(seed: u64) -> u64 {
    Simulation::new().run(seed, number).unwrap()
}

#[test]
fn a_simulation_that_notes_a_number_for_each_seed() {
    let _limit = rmi_testkit::time_limit();
    Simulation::new().seeds(0..1).check(|| {
        let number = number();
        assert_ne!(env::var("FATAL_NUMBER"), Ok(number.to_string()));
        if let Some(path) = env::var_os("NUMBERS") {
            let mut file = fs::File::options().append(true).open(path).unwrap();
            file.write_all(format!("{number}\n").as_bytes()).unwrap();
        }
    });
}

/// The status, and all that it printed.
fn campaign(options: &str, test: &str, variable: (&str, &str)) -> (i32, String) {
    let mut command = Command::new("timeout");
    command
        .args(["100", env!("CARGO_BIN_EXE_rmi"), "campaign"])
        .args(options.split(' '));
    command.arg("--").arg(env::current_exe().unwrap()).arg(test);
    let output = command.env(variable.0, variable.1).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat());
    (output.status.code().unwrap(), text.unwrap())
}

#[test]
fn each_seed_is_tried_once() {
    let (_limit, file) = (
        rmi_testkit::time_limit(),
        tempfile::NamedTempFile::new().unwrap(),
    );
    let variable = ("NUMBERS", file.path().to_str().unwrap());
    let outcome = campaign("--first 5 --seeds 23 --batch 4 --jobs 3", SUBJECT, variable);
    assert_eq!(outcome, (0, "23 seeds passed\n".to_owned()));
    let noted = fs::read_to_string(&file).unwrap();
    let mut noted = Vec::from_iter(noted.lines().map(|it| it.parse::<u64>().unwrap()));
    let mut expected = Vec::from_iter((5..28).map(number_of));
    noted.sort_unstable();
    expected.sort_unstable();
    assert_eq!(noted, expected);
}

#[test]
fn a_failure_ends_it_with_the_seed() {
    let (_limit, fatal) = (rmi_testkit::time_limit(), number_of(17).to_string());
    let (status, text) = campaign(
        "--seeds 1000000000 --batch 5",
        SUBJECT,
        ("FATAL_NUMBER", &fatal),
    );
    assert!(
        status == 1 && text.contains("RMI_SEED=17") && text.contains("15..20"),
        "{text}"
    );
}

#[test]
fn a_command_that_simulates_nothing_does_not_pass() {
    let _limit = rmi_testkit::time_limit();
    let (status, text) = campaign("--seeds 10", "a_misspelt_name", ("RMI_SEED", "3"));
    assert!(status == 1 && text.contains("ran no simulation"), "{text}");
    for refused in [
        "--seeds 0",
        "--seeds 2 --first 18446744073709551615",
        "--seeds 1 --jobs 0",
    ] {
        assert_eq!(campaign(refused, SUBJECT, ("RMI_SEED", "3")).0, 2);
    }
}
