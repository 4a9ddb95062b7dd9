//! The command `mirror`, as processes with real files and sockets.

mod commands;
#[cfg(all(feature = "spdk", feature = "verbs"))]
mod guest;
mod kills;
mod mishaps;

use std::time::Duration;

use rmi_testkit::process::Sandbox;

/// The data and its checksums. The last page is each copy's own.
const COMPARE: &str =
    "cmp --ignore-initial 1M --bytes $(($(stat -c %s 0) - 1024 * 1024 - 4096)) 0 1";

fn place(seconds: u64) -> Sandbox {
    Sandbox::new(
        env!("CARGO_TARGET_TMPDIR"),
        env!("CARGO_BIN_EXE_mirror"),
        Duration::from_secs(seconds),
    )
}

/// Makes the files `0` and `1`, of which the first is the owner's.
fn create(place: &Sandbox) {
    let options = "--name vol --size 4M --region-size 64K";
    place.run(&format!(
        "\"$RMI\" create 0 {options} --owner; \"$RMI\" create 1 {options}"
    ));
}

/// The arguments that start node `side`.
fn node(side: usize, ports: [u16; 2]) -> String {
    let (listen, peer) = (ports[side], ports[1 - side]);
    format!(
        "serve {side} --listen 127.0.0.1:{listen} --peer 127.0.0.1:{peer} --transport tcp --nbd \"unix:$SOCKETS/{side}\""
    )
}

/// A line of `mirror status`.
fn field(place: &Sandbox, side: usize, name: &str) -> String {
    let status = place.run(&format!("\"$RMI\" status {side}"));
    let line = status.lines().find_map(|line| line.strip_prefix(name));
    line.unwrap_or_else(|| panic!("{status}"))
        .trim_start_matches([':', ' '])
        .to_owned()
}

/// Returns which side is the owner.
fn wait_until_mirrored(place: &Sandbox) -> usize {
    loop {
        // This is asked first, since until the nodes meet their states are those that they stopped with.
        let is_heard = (0..2).all(|side| field(place, side, "serving") == "yes");
        let states = [0, 1].map(|side| field(place, side, "state"));
        assert!(!states.contains(&"diverged".to_owned()), "{states:?}");
        match states.each_ref().map(String::as_str) {
            ["owner", "follower"] if is_heard => return 0,
            ["follower", "owner"] if is_heard => return 1,
            _ => std::thread::sleep(Duration::from_millis(20)),
        }
    }
}
