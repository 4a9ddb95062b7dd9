//! SPDK's JSON configuration files. SPDK's own reader does not say where a fault is.

use std::path::{Path, PathBuf};
use std::{fmt, fs};

use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

use crate::Error;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with the key `subsystems`")]
struct File {
    #[serde(default)]
    subsystems: Vec<Subsystem>,
}

#[derive(Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "an object with the keys `subsystem` and `config`"
)]
struct Subsystem {
    subsystem: String,
    config: Option<Vec<Entry>>,
}

#[derive(Debug, Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "an object with the keys `method` and `params`"
)]
pub(crate) struct Call {
    #[serde(skip)]
    pub(crate) subsystem: String,
    /// As in `entry 2`, or `call 3 of entry 2`.
    #[serde(skip)]
    place: String,
    pub(crate) method: String,
    pub(crate) params: Option<Map<String, Value>>,
}

/// One call, or a batch of them, which SPDK saves from 26.05 on.
struct Entry(Vec<Call>);

impl<'de> Deserialize<'de> for Entry {
    // An untagged enum would lose the place and the cause of a fault.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;

        impl<'de> Visitor<'de> for Either {
            type Value = Vec<Call>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an object with the keys `method` and `params`, or an array of them")
            }

            fn visit_map<A: MapAccess<'de>>(self, call: A) -> Result<Vec<Call>, A::Error> {
                Call::deserialize(MapAccessDeserializer::new(call)).map(|call| vec![call])
            }

            fn visit_seq<A: SeqAccess<'de>>(self, batch: A) -> Result<Vec<Call>, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(batch))
            }
        }

        deserializer.deserialize_any(Either).map(Self)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Config {
    file: PathBuf,
    pub(crate) calls: Vec<Call>,
}

impl Config {
    pub(crate) fn read(file: &Path) -> Result<Self, Error> {
        let calls = fs::read(file)
            .map_err(|error| error.to_string())
            .and_then(|bytes| parse(&bytes));
        let file = file.to_owned();
        match calls {
            Ok(calls) => Ok(Self { file, calls }),
            Err(cause) => Err(Error::Config { file, cause }),
        }
    }

    pub(crate) fn blame(&self, call: &Call, cause: impl fmt::Display) -> Error {
        let Call {
            subsystem, place, ..
        } = call;
        let cause = format!("{place} of the subsystem `{subsystem}`: {cause}");
        Error::Config {
            file: self.file.clone(),
            cause,
        }
    }
}

fn parse(bytes: &[u8]) -> Result<Vec<Call>, String> {
    // JSON starts with an ASCII character, after a byte-order mark or not.
    if bytes.iter().take(4).any(|&byte| byte == 0) {
        return Err("it is in UTF-16 or UTF-32; save it as UTF-8".to_owned());
    }
    let text = bytes.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(bytes);
    // SPDK allows comments. They become spaces, so the positions in errors hold.
    let text = json_comments::CommentSettings::c_style().strip_comments(text);
    let file: File = serde_json::from_reader(text).map_err(|error| error.to_string())?;
    let mut calls = Vec::new();
    for Subsystem { subsystem, config } in file.subsystems {
        for (entry, Entry(batch)) in (1..).zip(config.unwrap_or_default()) {
            let is_single = batch.len() == 1;
            calls.extend((1..).zip(batch).map(|(number, call)| Call {
                subsystem: subsystem.clone(),
                place: match is_single {
                    true => format!("entry {entry}"),
                    false => format!("call {number} of entry {entry}"),
                },
                ..call
            }));
        }
    }
    Ok(calls)
}

#[cfg(test)]
mod tests {
    use super::*;
    use rmi_testkit::time_limit;

    #[test]
    fn a_mark_comments_crlf_and_null_are_taken() {
        let _limit = time_limit();
        let text = "\u{FEFF}{ // disks\r\n\"subsystems\": [{\"subsystem\": \"sock\", \"config\": null},\r\n\
            {\"subsystem\": \"bdev\", /* two */ \"config\": [{\"method\": \"a\"}, {\"method\": \"b\", \"params\": {\"path\": \"//x\"}}]}]}";
        let calls = parse(text.as_bytes()).unwrap();
        assert_eq!(
            (calls.len(), &calls[1].params.as_ref().unwrap()["path"]),
            (2, &"//x".into())
        );
        let config = Config {
            file: "t.json".into(),
            calls,
        };
        let error = config.blame(&config.calls[1], "no").to_string();
        assert_eq!(error, "t.json: entry 2 of the subsystem `bdev`: no");
    }

    #[test]
    fn a_batch_is_its_calls_in_order() {
        let _limit = time_limit();
        let text = br#"{"subsystems": [{"subsystem": "nvmf", "config":
            [{"method": "a"}, [], [{"method": "b"}, {"method": "c"}], {"method": "d"}]}]}"#;
        let calls = parse(text).unwrap();
        assert_eq!(
            Vec::from_iter(calls.iter().map(|it| (&*it.method, &*it.place))),
            [
                ("a", "entry 1"),
                ("b", "call 1 of entry 3"),
                ("c", "call 2 of entry 3"),
                ("d", "entry 4")
            ]
        );
    }

    #[test]
    fn a_fault_is_named_with_its_place() {
        let _limit = time_limit();
        for (text, cause) in [
            (&b""[..], "EOF"),
            (b"\xFF\xFE{\0}\0", "UTF-16"),
            (b"\xFE\xFF\0{\0}", "UTF-16"),
            (b"{\0}\0", "UTF-16"),
            (
                b"{\n\"subsytems\": []}",
                "unknown field `subsytems`, expected `subsystems` at line 2",
            ),
            (
                br#"{"subsystems": [{"subsystem": "bdev", "config": [{}]}]}"#,
                "missing field `method`",
            ),
            (
                br#"{"subsystems": [{"subsystem": "bdev", "config": [[{"metod": "a"}]]}]}"#,
                "unknown field `metod`",
            ),
            (
                br#"{"subsystems": [1]}"#,
                "the keys `subsystem` and `config`",
            ),
            (b"{\"subsystems\": [],\n}", "trailing comma at line 2"),
        ] {
            let error = parse(text).unwrap_err();
            assert!(error.contains(cause), "{error}");
        }
    }
}
