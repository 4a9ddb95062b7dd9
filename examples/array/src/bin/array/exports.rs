//! The volumes that one node offers over NBD, vhost-user-blk or ublk.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use rmi::CancelToken;
use rmi::exports::{ExportOptions, Servers};
use rmi::sync::Mutex;
use rmi_array::Array;

/// For each export's requests, once it is to stop.
const GRACE: Duration = Duration::from_secs(10);

#[derive(Parser, Clone)]
#[group(id = "volume_export")]
#[command(no_binary_name = true, override_usage = "'VOLUME [OPTIONS]'")]
pub struct Export {
    /// A volume, or a snapshot, which is read-only
    volume: String,
    #[command(flatten)]
    options: ExportOptions,
    /// Refuse writes
    #[arg(long)]
    read_only: bool,
}

impl Export {
    pub fn from_line(line: &str) -> Result<Self> {
        Self::from_arguments(shlex::split(line).context("a quote is not closed")?)
    }

    pub fn from_arguments(arguments: Vec<String>) -> Result<Self> {
        Ok(Self::try_parse_from(arguments)?)
    }

    /// The same export, for a process with another current folder.
    pub fn to_arguments(&self) -> Result<Vec<String>> {
        let mut arguments = self.options.to_arguments()?;
        arguments.extend(self.read_only.then(|| "--read-only".to_owned()));
        arguments.extend(["--".to_owned(), self.volume.clone()]);
        Ok(arguments)
    }

    /// Finds the mistakes that it can before the pool is up.
    pub fn check(&self) -> Result<()> {
        self.options
            .prepare()
            .map(drop)
            .with_context(|| format!("could not export {:?}", self.volume))
    }
}

/// By volume. It is `None` once the node is stopping.
pub struct Exports(Mutex<Option<Vec<(String, Servers)>>>);

impl Default for Exports {
    fn default() -> Self {
        Self(Mutex::new(Some(Vec::new())))
    }
}

impl Exports {
    /// Returns what to give to the clients.
    pub fn add(&self, array: &Array, export: &Export) -> Result<Vec<String>> {
        let volume = array.open(&export.volume)?;
        let mut all = self.0.lock();
        let all = all.as_mut().context("the node is stopping")?;
        let servers = export
            .options
            .prepare()?
            .read_only(export.read_only)
            .start(volume)?;
        let places = servers.places().collect();
        all.push((export.volume.clone(), servers));
        Ok(places)
    }

    /// The pool may not be up yet, and the volume may not have been made.
    pub fn keep_trying(&self, array: &Array, export: &Export) {
        let mut last_cause = None;
        loop {
            let cause = match self.add(array, export) {
                Ok(places) => return places.iter().for_each(crate::say),
                Err(error) => format!("{error:#}"),
            };
            if CancelToken::current().wait_timeout(Duration::from_millis(250)) {
                return;
            } else if last_cause.replace(cause.clone()).as_ref() != Some(&cause) {
                tracing::warn!("{:?} is not exported yet: {cause}", export.volume);
            }
        }
    }

    pub fn remove(&self, volume: &str) -> Result<()> {
        let Some(all) = &mut *self.0.lock() else {
            bail!("the node is stopping")
        };
        let removed = Vec::from_iter(all.extract_if(.., |(name, _)| name == volume));
        ensure!(!removed.is_empty(), "this node does not export {volume:?}");
        removed
            .into_iter()
            .map(|(_, servers)| servers.shutdown(GRACE))
            .fold(Ok(()), Result::and)?;
        Ok(())
    }

    pub fn stop(&self, array: &Array) {
        let all = self.0.lock().take().unwrap_or_default();
        rmi::scope(|s| {
            for (volume, servers) in all {
                s.spawn(move || {
                    servers
                        .shutdown(GRACE)
                        .inspect_err(|error| tracing::warn!("the export of `{volume}`: {error}"))
                });
            }
        });
        array.stop_waiting();
    }
}
