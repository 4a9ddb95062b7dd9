//! Adding and removing volumes. Each step is a blocking call, and the undoing of one is an error path.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rmi::block::{BlockDevice, Info};
use rmi::spdk::{self, Bdev, Registration, SpdkBuilder};
use rmi::sync::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::export::{self, Portal, call};
use crate::{Encrypted, Header, Secret};

const CLUSTER: &str = "gateway";

/// How to reach the cluster. Its keyring is named in its configuration file.
#[derive(clap::Args, Debug)]
pub struct Ceph {
    /// Ceph's configuration file
    #[arg(long, value_name = "PATH", default_value = "/etc/ceph/ceph.conf")]
    pub ceph_conf: PathBuf,
    /// The Ceph user, without `client.`
    #[arg(long, value_name = "ID", default_value = "admin")]
    pub ceph_user: String,
}

/// An image, and its key. This is what `save_config` keeps.
#[derive(clap::Args, Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Volume {
    /// The volume's name, which ends its NQN
    pub name: String,
    /// The RBD image
    #[arg(long, value_name = "POOL/IMAGE")]
    pub image: String,
    /// A file of hexadecimal digits that only its owner can read
    #[arg(long, value_name = "PATH")]
    pub key_file: PathBuf,
}

/// The parameters of `gateway_add_volume`.
#[derive(clap::Args, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Addition {
    /// What to export.
    #[command(flatten)]
    pub volume: Volume,
    /// The NQN of a host that may connect; may be repeated
    #[arg(long = "host", value_name = "NQN", required = true)]
    pub hosts: Vec<String>,
    /// The image is new: give it a header, for this key
    #[arg(long)]
    #[serde(default)]
    pub format: bool,
    /// With --format: 512 or 4096 [default: 4096]
    #[arg(long, value_name = "BYTES", requires = "format")]
    pub block_size: Option<u32>,
}

/// The parameters of `gateway_remove_volume`.
#[derive(clap::Args, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Name {
    /// The volume's name
    pub name: String,
}

/// A volume that is being served.
#[derive(Debug, Serialize)]
pub struct Listing {
    #[serde(flatten)]
    volume: Volume,
    nqn: String,
    hosts: Vec<String>,
    uuid: String,
    size: u64,
    block_size: u32,
}

/// The volumes of one process, which share one connection to the cluster.
pub struct Gateway {
    ceph: Ceph,
    portal: Portal,
    /// Held for the whole of a change. No request of a host takes it.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    is_connected: bool,
    volumes: BTreeMap<String, (Volume, Info)>,
}

impl Gateway {
    /// Adds a gateway's RPC methods to `builder`.
    pub fn install(ceph: Ceph, portal: Portal, builder: SpdkBuilder) -> SpdkBuilder {
        let gateway = Arc::new(Self {
            ceph,
            portal,
            state: Mutex::default(),
        });
        let builder = gateway.method(builder, "gateway_add_volume", Self::add);
        let builder = gateway.method(builder, "gateway_remove_volume", Self::remove);
        let builder = gateway.method(builder, "gateway_list_volumes", Self::list);
        gateway.method(builder, "bdev_gateway_create", |gateway, volume: Volume| {
            gateway
                .open(&mut gateway.state.lock(), &volume, None)
                .map(|_| volume.name)
        })
    }

    fn method<P: DeserializeOwned + 'static, R: Serialize + 'static>(
        self: &Arc<Self>,
        builder: SpdkBuilder,
        name: &str,
        method: fn(&Self, P) -> Result<R>,
    ) -> SpdkBuilder {
        let gateway = Arc::clone(self);
        builder.rpc_method(name, move |params| {
            Ok(method(&gateway, params).map_err(|error| format!("{error:#}"))?)
        })
    }

    fn add(
        &self,
        Addition {
            volume,
            hosts,
            format,
            block_size,
        }: Addition,
    ) -> Result<Listing> {
        export::check_hosts(&hosts)?;
        ensure!(
            format || block_size.is_none(),
            "a block size is chosen only with `format`"
        );
        let mut state = self.state.lock();
        let info = self.open(
            &mut state,
            &volume,
            format.then(|| block_size.unwrap_or(4096)),
        )?;
        if let Err(error) = self.portal.export(&volume.name, info.id, &hosts) {
            close(&mut state, &volume.name)?;
            let advice = if format {
                ", which is formatted now"
            } else {
                ""
            };
            return Err(error.context(format!("could not export {}{advice}", volume.image)));
        }
        tracing::info!(
            "serving {} as {}",
            volume.image,
            export::nqn_of(&volume.name)
        );
        listing(&volume, info)
    }

    fn remove(&self, Name { name }: Name) -> Result<()> {
        let mut state = self.state.lock();
        ensure!(
            state.volumes.contains_key(&name),
            "there is no volume {name:?}"
        );
        export::withdraw(&name)?;
        close(&mut state, &name)
    }

    fn list(&self, (): ()) -> Result<Vec<Listing>> {
        let volumes = self.state.lock().volumes.clone();
        volumes
            .values()
            .map(|(volume, info)| listing(volume, *info))
            .collect()
    }

    /// Makes the volume's bdev. With a block size, it formats the image first.
    fn open(&self, state: &mut State, volume: &Volume, format: Option<u32>) -> Result<Info> {
        let Volume {
            name,
            image,
            key_file,
        } = volume;
        let is_plain = name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
        ensure!(
            is_plain && (1..=64).contains(&name.len()),
            "the name {name:?} must be 1 to 64 letters, digits, `-` or `_`"
        );
        ensure!(
            !state.volumes.contains_key(name),
            "there is a volume `{name}` already"
        );
        if let Some((twin, _)) = state
            .volumes
            .values()
            .find(|(other, _)| other.image == *image)
        {
            anyhow::bail!("{image} is served already, as `{}`", twin.name);
        }
        let (pool, rbd_name) = image
            .split_once('/')
            .with_context(|| format!("the image {image:?} must be POOL/IMAGE"))?;
        let secret = Secret::read(key_file)?;
        self.connect(state)?;

        let base = base_of(name);
        let params = json!({ "name": base, "cluster_name": CLUSTER, "pool_name": pool, "rbd_name": rbd_name, "block_size": 512 });
        call("bdev_rbd_create", params)
            .with_context(|| format!("could not open {image}; does `rbd info` find it?"))?;
        let stack = || {
            let bdev = Bdev::open(&base)?;
            // SPDK would save it without its cluster.
            bdev.omit_from_saved_config()?;
            let header = match format {
                Some(block_size) => Header::write(&bdev, &secret, block_size)?,
                None => Header::read(&bdev, &secret)?,
            };
            let registration = Registration::new(name)
                .base(&bdev)
                .saved_as("bdev_gateway_create", volume);
            let device = Encrypted::new(bdev, &header, secret.key(header.id)?);
            let info = device.info();
            registration.register(device)?;
            anyhow::Ok(info)
        };
        let info = stack().inspect_err(|_| drop(call("bdev_rbd_delete", json!({ "name": base }))));
        let info = info.with_context(|| format!("could not use {image}"))?;
        state.volumes.insert(name.clone(), (volume.clone(), info));
        Ok(info)
    }

    fn connect(&self, state: &mut State) -> Result<()> {
        if !state.is_connected {
            let settings = json!({
                // Another gateway may write the same image, so nothing is cached.
                "rbd_cache": "false",
                // At these limits one stalled OSD would hold up every volume. SPDK's queues bound them.
                "objecter_inflight_ops": "0",
                "objecter_inflight_op_bytes": "0",
                "client_mount_timeout": "20",
            });
            let Ceph {
                ceph_conf,
                ceph_user,
            } = &self.ceph;
            let params = json!({ "name": CLUSTER, "user_id": ceph_user, "config_file": ceph_conf, "config_param": settings });
            let cluster = || {
                format!(
                    "could not connect as `{ceph_user}` to the cluster in {}",
                    ceph_conf.display()
                )
            };
            call("bdev_rbd_register_cluster", params).with_context(cluster)?;
            state.is_connected = true;
        }
        Ok(())
    }
}

fn base_of(name: &str) -> String {
    format!("{name}.rbd")
}

fn close(state: &mut State, name: &str) -> Result<()> {
    state.volumes.remove(name);
    let flushed = spdk::unregister(name);
    call("bdev_rbd_delete", json!({ "name": base_of(name) }))?;
    Ok(flushed?)
}

fn listing(volume: &Volume, info: Info) -> Result<Listing> {
    Ok(Listing {
        volume: volume.clone(),
        nqn: export::nqn_of(&volume.name),
        hosts: export::hosts_of(&volume.name)?.unwrap_or_default(),
        uuid: info.id.to_string(),
        size: info.size,
        block_size: info.block_size,
    })
}
