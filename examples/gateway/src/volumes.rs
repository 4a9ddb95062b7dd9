//! Adding and removing volumes. Each step is a blocking call, and the undoing of one is an error path.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rmi::block::{BlockDevice, Info};
use rmi::spdk::{self, Bdev, Registration, SpdkBuilder, keyring};
use rmi::sync::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::export::{self, Host, Portal, call};
use crate::{Admission, Ceph, Cluster, Encrypted, Header, HostSecret, Secret, blocking, ceph};

/// An image, its key and its hosts' secrets. This is what `save_config` keeps.
#[derive(clap::Args, Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Volume {
    /// The volume's name, which ends its NQN
    pub name: String,
    /// The RBD image, which must not have Ceph's exclusive-lock feature
    #[arg(long, value_name = "POOL/IMAGE")]
    pub image: String,
    /// A file of hexadecimal digits that only its owner can read
    #[arg(long, value_name = "PATH")]
    pub key_file: PathBuf,
    /// The file of each host that has a secret, by the host's NQN.
    #[arg(skip)]
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub secret_files: BTreeMap<String, PathBuf>,
}

impl Volume {
    /// What SPDK's keyring calls the secret of `host`. Saved configurations have these names.
    fn secret_name(&self, host: &str) -> String {
        format!("{}.{}", self.name, hex::encode(&Sha256::digest(host)[..16]))
    }

    fn host(&self, nqn: String) -> Host {
        let has_secret = self.secret_files.contains_key(&nqn);
        let dhchap_key = has_secret.then(|| self.secret_name(&nqn));
        Host { nqn, dhchap_key }
    }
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
    /// The image is new: give it a header, for this key. An image with any data is refused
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
    admission: Admission,
    /// Held for the whole of a change. No request of a host takes it.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Set once the shared connection has been made.
    cluster: Option<Cluster>,
    volumes: BTreeMap<String, (Volume, Info)>,
}

impl Gateway {
    /// Adds a gateway's RPC methods to `builder`, and guards those of SPDK's that admit hosts.
    pub fn install(
        ceph: Ceph,
        portal: Portal,
        admission: Admission,
        builder: SpdkBuilder,
    ) -> Result<SpdkBuilder> {
        let builder = export::set_defaults(admission.guard(builder)?);
        let gateway = Arc::new(Self {
            ceph,
            portal,
            admission,
            state: Mutex::default(),
        });
        let builder = gateway.method(builder, "gateway_add_volume", Self::add);
        let builder = gateway.method(builder, "gateway_remove_volume", Self::remove);
        let builder = gateway.method(builder, "gateway_list_volumes", Self::list);
        let create = |gateway: &Self, volume: Volume| {
            gateway
                .open(&mut gateway.state.lock(), &volume, None)
                .map(|_| volume.name)
        };
        Ok(gateway.method(builder, "bdev_gateway_create", create))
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
        if let Some(host) = volume.secret_files.keys().find(|it| !hosts.contains(it)) {
            anyhow::bail!("{host:?} has a secret, but is not among the hosts");
        }
        let hosts = Vec::from_iter(hosts.into_iter().map(|nqn| volume.host(nqn)));
        self.admission.check_new(&self.portal.addresses(), &hosts)?;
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
            secret_files,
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
        let secret = Secret::read(key_file)?;
        let host_secrets = secret_files
            .iter()
            .map(|(host, path)| Ok((volume.secret_name(host), HostSecret::read(path)?)))
            .collect::<Result<Vec<_>>>()?;
        let mut cluster = blocking(|| Cluster::new(&self.ceph))?;
        if let Some(served) = &state.cluster {
            cluster.require_same_as(served);
        }
        // SPDK waits for Ceph on its first reactor. A cluster that hangs stops the call here instead.
        blocking(|| {
            cluster.with_image(image, |image| {
                let header = format.map(|block_size| Header::write(image, &secret, block_size));
                header.transpose()
            })
        })?;
        if state.cluster.is_none() {
            cluster.connect()?;
            state.cluster = Some(cluster);
        }

        let base = base_of(name);
        ceph::create_bdev(&base, image)?;
        let mut added = Vec::new();
        let mut stack = || {
            for (name, secret) in &host_secrets {
                keyring::add(name, secret.text()).context("could not add a host's secret")?;
                added.push(name);
            }
            let bdev = Bdev::open(&base)?;
            // SPDK would save it without its cluster.
            bdev.omit_from_saved_config()?;
            let header = Header::read(&bdev, &secret)?;
            let registration = Registration::new(name)
                .base(&bdev)
                .saved_as("bdev_gateway_create", volume);
            let device = Encrypted::new(bdev, &header, secret.key(header.id)?);
            let info = device.info();
            registration.register(device)?;
            anyhow::Ok(info)
        };
        let info = stack().inspect_err(|_| {
            added.iter().for_each(|name| drop(keyring::remove(name)));
            drop(call("bdev_rbd_delete", json!({ "name": base })));
        });
        let info = info.with_context(|| format!("could not use {image}"))?;
        state.volumes.insert(name.clone(), (volume.clone(), info));
        Ok(info)
    }
}

fn base_of(name: &str) -> String {
    format!("{name}.rbd")
}

fn close(state: &mut State, name: &str) -> Result<()> {
    if let Some((volume, _)) = state.volumes.remove(name) {
        for host in volume.secret_files.keys() {
            keyring::remove(&volume.secret_name(host))?;
        }
    }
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
