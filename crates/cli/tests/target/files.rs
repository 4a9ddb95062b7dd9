//! Configuration files, as people save and mistype them.

use std::fs;

use serde_json::{Value, json};

use crate::commands::malloc;
use crate::served::*;
use crate::{free_port, nvme_tcp_config, on_one_core};

/// With the sections bdev, nvmf and scheduler, on many lines.
fn config() -> String {
    let mut config: Value = nvme_tcp_config(&malloc(), free_port()).parse().unwrap();
    let sections = config["subsystems"].as_array_mut().unwrap();
    sections[1]["config"][3]["params"]["secure_channel"] = false.into();
    let choice = json!({ "method": "framework_set_scheduler", "params": { "name": "dynamic", "load_limit": 10 } });
    sections.push(json!({ "subsystem": "scheduler", "config": [choice] }));
    format!("{config:#}")
}

fn target() -> String {
    let cores = on_one_core();
    format!("exec \"$RMI\" target -c t.json -r rpc --no-governor {cores}")
}

#[test]
fn a_file_from_windows_works_or_its_encoding_is_named() {
    let place = ServeSandbox::new();
    let text = format!("\u{FEFF}{}", config().replace('\n', "\r\n"));
    fs::write(place.path("t.json"), &text).unwrap();
    place.serve(&target()).stop();
    let wide = Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    fs::write(place.path("t.json"), wide).unwrap();
    let log = place.try_run(&target()).stderr;
    assert_mentions(&String::from_utf8_lossy(&log), &["t.json: it is in UTF-16"]);
}

#[test]
fn a_misspelt_key_at_any_depth_fails_with_its_place() {
    const UNKNOWN: &str = "a parameter is unknown";
    for (key, place_in_file, cause) in [
        ("params", "at line", "unknown field `paramsx`"),
        ("num_blocks", "entry 1 of the subsystem `bdev`", UNKNOWN),
        ("bdev_name", "entry 3 of the subsystem `nvmf`", UNKNOWN),
        ("trsvcid", "entry 4 of the subsystem `nvmf`", UNKNOWN),
        (
            "secure_channel",
            "entry 4 of the subsystem `nvmf`",
            "`secure_channelx`",
        ),
        (
            "load_limit",
            "entry 1 of the subsystem `scheduler`",
            "`load_limitx`",
        ),
    ] {
        let place = ServeSandbox::new();
        let text = config().replace(&format!("\"{key}\""), &format!("\"{key}x\""));
        fs::write(place.path("t.json"), text).unwrap();
        let output = place.try_run(&target());
        let log = String::from_utf8_lossy(&output.stderr);
        assert_mentions(&log, &["error: t.json: ", place_in_file, cause]);
        assert_eq!(output.status.code(), Some(1), "{key}");
    }
}
