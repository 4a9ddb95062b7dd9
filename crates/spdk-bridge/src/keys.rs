//! The parameters that each of SPDK's RPC methods takes.
//!
//! Some methods pass over a key that they do not know, so a misspelt `secure_channel` would leave a
//! listener without TLS. The others refuse it, but do not name it. Every object inside the
//! parameters is decoded strictly.

use serde_json::{Map, Value};

/// The name and the keys of each table by which the installed SPDK decodes an object.
type Decoders = [(&'static str, &'static [&'static str])];

/// A method that passes over unknown keys.
struct Lenient {
    method: &'static str,
    /// Its keys in 26.01 and 26.05, for an install whose own tables could not be read.
    own_keys: &'static str,
    /// Those that it leaves to a transport. `rpc.py` sends some whichever transports are built.
    transport_keys: &'static str,
    /// In the names of the transports' tables.
    transport_tables: Option<&'static str>,
}

const LENIENT: &[Lenient] = &[
    Lenient {
        method: "keyring_file_add_key",
        own_keys: "name path",
        transport_keys: "",
        transport_tables: None,
    },
    Lenient {
        method: "nvmf_create_transport",
        own_keys: "abort_timeout_sec acceptor_poll_rate ack_timeout buf_cache_size \
            data_wr_pool_size dif_insert_or_strip disable_command_passthru in_capsule_data_size \
            io_unit_size iobuf_large_cache_size iobuf_small_cache_size kas masked_fuses \
            masked_oncs max_aq_depth max_io_qpairs_per_ctrlr max_io_size max_queue_depth \
            min_kato num_shared_buffers tgt_name trtype zcopy",
        transport_keys: "acceptor_backlog c2h_success control_msg_num disable_adaptive_irq \
            disable_compare disable_mappable_bar0 disable_shadow_doorbells \
            enable_intr_mode_sq_spreading max_srq_depth no_srq no_wr_batching num_cqe \
            sock_priority",
        transport_tables: Some("_transport_opts_"),
    },
    Lenient {
        method: "nvmf_discovery_add_referral",
        own_keys: "address secure_channel subnqn tgt_name",
        transport_keys: "",
        transport_tables: None,
    },
    Lenient {
        method: "nvmf_subsystem_add_host",
        own_keys: "dhchap_ctrlr_key dhchap_key host nqn tgt_name",
        transport_keys: "psk",
        transport_tables: Some("_add_host_opts_"),
    },
    Lenient {
        method: "nvmf_subsystem_add_listener",
        own_keys: "ana_state listen_address nqn secure_channel sock_impl tgt_name",
        transport_keys: "numa_id",
        transport_tables: Some("_listen_opts_"),
    },
    Lenient {
        method: "nvmf_subsystem_add_ns",
        own_keys: "namespace nqn tgt_name",
        transport_keys: "",
        transport_tables: Some("_ns_opts_"),
    },
    Lenient {
        method: "vhost_create_blk_controller",
        own_keys: "cpumask ctrlr dev_name transport",
        transport_keys: "packed_ring readonly",
        transport_tables: None,
    },
];

/// In order. Empty if they are not known.
fn keys_of(method: &str, decoders: &Decoders) -> Vec<&'static str> {
    let read = |is_meant: &dyn Fn(&str) -> bool| {
        let tables = decoders.iter().filter(|(name, _)| is_meant(name));
        Vec::from_iter(tables.flat_map(|(_, keys)| keys.iter().copied()))
    };
    // SPDK's own checks hold its methods' tables to this name.
    let table = format!("rpc_{method}_decoders");
    let mut keys = read(&|name| name == table);
    if let Some(lenient) = LENIENT.iter().find(|it| it.method == method) {
        if keys.is_empty() {
            keys.extend(lenient.own_keys.split_whitespace());
        }
        keys.extend(lenient.transport_keys.split_whitespace());
        if let Some(part) = lenient.transport_tables {
            keys.extend(read(&|name| name.contains(part)));
        }
    }
    keys.sort_unstable();
    keys.dedup();
    keys
}

/// Names a parameter that the method does not take.
pub(crate) fn check(
    method: &str,
    params: Option<&Map<String, Value>>,
    decoders: &Decoders,
) -> Result<(), String> {
    let known = keys_of(method, decoders);
    let mut keys = params.into_iter().flat_map(Map::keys);
    match keys.find(|key| !known.is_empty() && !known.contains(&key.as_str())) {
        None => Ok(()),
        Some(key) => Err(format!(
            "a parameter is unknown: `{method}` has no `{key}`, and takes {}",
            known.join(", ")
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rmi_testkit::time_limit;

    fn takes(method: &str, key: &str, decoders: &Decoders) -> bool {
        let params = Map::from_iter([(key.to_owned(), Value::Null)]);
        check(method, Some(&params), decoders).is_ok()
    }

    #[test]
    fn a_later_release_has_the_keys_of_its_own_tables() {
        let _limit = time_limit();
        let listen = "nvmf_subsystem_add_listener";
        let later: &Decoders = &[
            ("rpc_nvmf_subsystem_add_listener_decoders", &["nqn", "tls"]),
            ("tcp_listen_opts_decoder", &["backlog"]),
            ("rpc_new_method_decoders", &["cipher"]),
        ];
        for (method, key, is_taken) in [
            (listen, "tls", true),
            (listen, "backlog", true),
            (listen, "tsl", false),
            (listen, "cipher", false),
            // That release has dropped it.
            (listen, "secure_channel", false),
            ("new_method", "cipher", true),
            ("new_method", "cypher", false),
            ("a_users_method", "anything", true),
        ] {
            assert_eq!(takes(method, key, later), is_taken, "{method} {key}");
        }
    }

    #[test]
    fn a_stripped_install_still_has_its_lenient_methods_checked() {
        let _limit = time_limit();
        assert!(takes("nvmf_subsystem_add_listener", "secure_channel", &[]));
        assert!(!takes("nvmf_subsystem_add_listener", "secure_chanel", &[]));
        assert!(!takes("nvmf_subsystem_add_listener", "psk", &[]));
    }
}
