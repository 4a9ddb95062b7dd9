//! SPDK's JSON configuration files. SPDK's own reader does not say where a fault is.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;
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
    config: Option<Vec<Call>>,
}

#[derive(Debug, Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "an object with the keys `method` and `params`"
)]
pub(crate) struct Call {
    #[serde(skip)]
    pub(crate) subsystem: String,
    /// In its subsystem, from 1.
    #[serde(skip)]
    number: usize,
    pub(crate) method: String,
    pub(crate) params: Option<Map<String, Value>>,
}

/// The methods that pass over a key they do not know, and the keys that they and the transports
/// know. A misspelt `secure_channel` would otherwise leave a listener without TLS.
const LENIENT: &[(&str, &str)] = &[
    (
        "nvmf_create_transport",
        "abort_timeout_sec acceptor_backlog acceptor_poll_rate ack_timeout buf_cache_size \
         c2h_success control_msg_num data_wr_pool_size dif_insert_or_strip disable_adaptive_irq \
         disable_command_passthru disable_mappable_bar0 disable_shadow_doorbells \
         in_capsule_data_size io_unit_size kas masked_fuses masked_oncs max_aq_depth \
         max_io_qpairs_per_ctrlr max_io_size max_queue_depth max_srq_depth min_kato no_srq \
         no_wr_batching num_cqe num_shared_buffers sock_priority tgt_name trtype zcopy",
    ),
    (
        "nvmf_discovery_add_referral",
        "address secure_channel subnqn tgt_name",
    ),
    (
        "nvmf_subsystem_add_host",
        "dhchap_ctrlr_key dhchap_key host nqn psk tgt_name",
    ),
    (
        "nvmf_subsystem_add_listener",
        "ana_state listen_address nqn secure_channel sock_impl tgt_name",
    ),
    ("nvmf_subsystem_add_ns", "namespace nqn tgt_name"),
];

impl Call {
    /// Names a parameter that SPDK 26.01 would pass over in silence.
    pub(crate) fn check_keys(&self) -> Result<(), String> {
        let Some((method, known)) = LENIENT.iter().find(|it| it.0 == self.method) else {
            return Ok(());
        };
        let known = Vec::from_iter(known.split(' '));
        let mut keys = self.params.iter().flat_map(Map::keys);
        match keys.find(|key| !known.contains(&key.as_str())) {
            None => Ok(()),
            Some(key) => Err(format!(
                "`{method}` has no parameter `{key}`; it takes {}",
                known.join(", ")
            )),
        }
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

    pub(crate) fn blame(&self, call: &Call, cause: impl std::fmt::Display) -> Error {
        let Call {
            subsystem, number, ..
        } = call;
        let cause = format!("entry {number} of the subsystem `{subsystem}`: {cause}");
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
    let calls = file
        .subsystems
        .into_iter()
        .flat_map(|Subsystem { subsystem, config }| {
            let numbered = (1..).zip(config.unwrap_or_default());
            numbered.map(move |(number, call)| Call {
                subsystem: subsystem.clone(),
                number,
                ..call
            })
        });
    Ok(calls.collect())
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
