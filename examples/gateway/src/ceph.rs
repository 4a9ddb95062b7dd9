//! Reaching the cluster, and checking that an image can be served.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{MemfdFlags, memfd_create};
use serde_json::json;

use crate::export::call;
use crate::librbd::{Client, Image};
use crate::private_file::{self, BYTE_ORDER_MARK};

/// What SPDK calls the connection that the volumes share.
const CLUSTER: &str = "gateway";

const SHARED_SETTINGS: [(&str, &str); 4] = [
    // Another gateway may write the same image, so nothing is cached.
    ("rbd_cache", "false"),
    // At these limits one stalled OSD would hold up every volume. SPDK's queues bound them.
    ("objecter_inflight_ops", "0"),
    ("objecter_inflight_op_bytes", "0"),
    ("client_mount_timeout", "20"),
];

/// For the short connection that checks or formats an image.
const CHECK_SETTINGS: [(&str, &str); 7] = [
    // Ceph logs a key that it cannot parse. This connection is the first to try it.
    ("log_to_stderr", "false"),
    ("err_to_stderr", "false"),
    ("log_file", ""),
    ("admin_socket", ""),
    ("rados_mon_op_timeout", "60"),
    ("rados_osd_op_timeout", "60"),
    // The search for data asks about every object of the image.
    ("rbd_concurrent_management_ops", "128"),
];

/// For a client that never connects, and only says where the key is. These keep it from reading it.
const LOOKUP_SETTINGS: [(&str, &str); 3] = [
    ("auth_client_required", "none"),
    ("auth_cluster_required", "none"),
    ("auth_service_required", "none"),
];

const EXCLUSIVE_LOCK: u64 = 1 << 2;
/// It, after the features that need it.
const LOCK_FEATURES: [(u64, &str); 4] = [
    (1 << 6, "journaling"),
    (1 << 4, "fast-diff"),
    (1 << 3, "object-map"),
    (EXCLUSIVE_LOCK, "exclusive-lock"),
];

/// How to reach the cluster. Its keyring is named in its configuration file.
#[derive(clap::Args, Debug)]
pub struct Ceph {
    /// Ceph's configuration file, which names a keyring that only its owner can read
    #[arg(long, value_name = "PATH", default_value = "/etc/ceph/ceph.conf")]
    pub ceph_conf: PathBuf,
    /// The Ceph user, without `client.`
    #[arg(long, value_name = "ID", default_value = "admin")]
    pub ceph_user: String,
}

/// A cluster's configuration and the user's key, for any number of connections.
///
/// Ceph parses the keyring as soon as it has read the configuration, and can abort the process for
/// one that an editor has saved. So connections get copies in memory: of the keyring in plain form,
/// and of the configuration with that copy named in it.
pub struct Cluster {
    user: String,
    /// For messages.
    source: PathBuf,
    configuration: File,
    _keys: Vec<File>,
    /// The `fsid` that every connection must find. The first one sets it.
    id: OnceLock<String>,
}

impl Cluster {
    /// Reads the configuration and the key. Blocks.
    pub fn new(ceph: &Ceph) -> Result<Self> {
        let (source, user) = (ceph.ceph_conf.clone(), ceph.ceph_user.clone());
        let read = || {
            let text = std::fs::read(&source)?;
            ensure!(
                !text.starts_with(BYTE_ORDER_MARK),
                "it starts with a byte-order mark, which Ceph cannot read; save it without one"
            );
            let client = new_client(&user, &source, &LOOKUP_SETTINGS)?;
            Ok((text, client))
        };
        let (text, client) =
            read().with_context(|| format!("could not read {}", source.display()))?;
        let key = client.get("key")?;
        if !key.is_empty() && String::from_utf8_lossy(&text).contains(&key) {
            private_file::read(&source)
                .with_context(|| format!("{} has a key in it", source.display()))?;
        }

        let (mut configuration, mut keys) = (file_in_memory()?, Vec::new());
        configuration.write_all(&text)?;
        writeln!(configuration, "\n[client.{user}]")?;
        for setting in ["keyring", "keyfile"] {
            let paths = client.get(setting)?;
            let mut paths = paths.split([',', ';', ' ', '\t']).map(Path::new);
            if let Some(path) = paths.find(|path| path.is_file() && File::open(path).is_ok()) {
                let unusable = || format!("could not use Ceph's {setting} {}", path.display());
                let copy = plain_copy(path).with_context(unusable)?;
                writeln!(configuration, "{setting} = {}", path_of(&copy).display())?;
                keys.push(copy);
            }
        }
        Ok(Self {
            user,
            source,
            configuration,
            _keys: keys,
            id: OnceLock::new(),
        })
    }

    /// Makes connections fail unless they reach the cluster that `other` has reached.
    pub(crate) fn require_same_as(&mut self, other: &Self) {
        self.id = other.id.clone();
    }

    /// Opens `POOL/IMAGE` over a connection of its own, checks it, and gives it to `f`. Blocks.
    pub fn with_image<R>(&self, name: &str, f: impl FnOnce(&Image<'_>) -> Result<R>) -> Result<R> {
        let (pool, image) = split(name)?;
        let client = new_client(&self.user, &path_of(&self.configuration), &SHARED_SETTINGS)?;
        let has_monitors = !client.get("mon_host")?.is_empty();
        let connection = client.connect().map_err(|error| {
            let advice = match error.kind() {
                _ if !has_monitors => "it has no `mon_host`",
                ErrorKind::TimedOut => "no monitor answers",
                _ => "does its keyring have that user's key?",
            };
            anyhow::Error::new(error).context(format!("{}; {advice}", self.unreachable()))
        })?;
        let found = connection.cluster_id()?;
        let served = self.id.get_or_init(|| found.clone());
        ensure!(
            found == *served,
            "{} now names the cluster {found}, but the gateway serves {served}; to change \
             clusters, restart the gateway",
            self.source.display()
        );
        let image = connection
            .open(pool, image)
            .with_context(|| format!("could not open {name}; does `rbd info` find it?"))?;
        check_sharing(&image, name)
            .and_then(|()| f(&image))
            .with_context(|| format!("could not use {name}"))
    }

    /// Makes the connection that the volumes share. Ceph may read the key again, so keep `self`. Parks.
    pub(crate) fn connect(&self) -> Result<()> {
        let params = json!({
            "name": CLUSTER,
            "user_id": self.user,
            "config_file": path_of(&self.configuration),
            "config_param": BTreeMap::from(SHARED_SETTINGS),
        });
        call("bdev_rbd_register_cluster", params).with_context(|| self.unreachable())?;
        Ok(())
    }

    fn unreachable(&self) -> String {
        let (user, path) = (&self.user, self.source.display());
        format!("could not connect as `{user}` to the cluster in {path}")
    }
}

/// Makes the image `POOL/IMAGE` a bdev, on the shared connection. Parks.
pub(crate) fn create_bdev(bdev: &str, name: &str) -> Result<()> {
    let (pool, image) = split(name)?;
    let params = json!({
        "name": bdev, "cluster_name": CLUSTER, "pool_name": pool, "rbd_name": image, "block_size": 512,
    });
    call("bdev_rbd_create", params).with_context(|| format!("could not open {name}"))?;
    Ok(())
}

fn split(name: &str) -> Result<(&str, &str)> {
    name.split_once('/')
        .with_context(|| format!("the image {name:?} must be POOL/IMAGE"))
}

fn new_client(user: &str, configuration: &Path, settings: &[(&str, &str)]) -> Result<Client> {
    let client = Client::new(user)?;
    for (name, value) in CHECK_SETTINGS.iter().chain(settings) {
        let refused = || format!("could not set Ceph's `{name}`");
        client.set(name, value).with_context(refused)?;
    }
    match client.read_configuration(configuration) {
        Err(error) if error.kind() == ErrorKind::InvalidInput => {
            bail!("it is not a Ceph configuration, with sections and `name = value` lines")
        }
        read => Ok(read.map(|()| client)?),
    }
}

fn file_in_memory() -> Result<File> {
    Ok(memfd_create("ceph", MemfdFlags::CLOEXEC)?.into())
}

fn path_of(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// A private file's lines, in the only form that Ceph's parser takes, as a file in memory.
fn plain_copy(path: &Path) -> Result<File> {
    let text = private_file::read(path)?;
    ensure!(!text.contains(&0), "it is not plain text; save it as UTF-8");
    let mut copy = file_in_memory()?;
    // Only a comment can have other characters.
    for line in text.split(|&byte| byte == b'\n').filter(|it| it.is_ascii()) {
        if !line.trim_ascii().is_empty() {
            copy.write_all(line.trim_ascii())?;
            copy.write_all(b"\n")?;
        }
    }
    Ok(copy)
}

/// Refuses an image that two gateways could not serve together.
fn check_sharing(image: &Image<'_>, name: &str) -> Result<()> {
    let features = image.features()?;
    if features & EXCLUSIVE_LOCK != 0 {
        let present = LOCK_FEATURES.iter().filter(|it| features & it.0 != 0);
        bail!(
            "it has Ceph's exclusive-lock feature, with which one gateway can get another shut out \
             of the cluster; turn that off, which keeps the data, with `rbd feature disable {name} {}`",
            Vec::from_iter(present.map(|it| it.1)).join(" ")
        );
    }
    ensure!(
        image.setting("rbd_cache")?.is_none_or(|it| it == "false"),
        "it or its pool turns Ceph's cache on, so gateways could serve old data; turn that off \
         with `rbd config image set {name} rbd_cache false`"
    );
    Ok(())
}
