//! Choosing the owner with a lease in etcd, through its JSON gateway.
//!
//! The node that has the pool's key, under its lease, takes over. That only decides who tries: the stores' epochs keep
//! the data safe whatever etcd says, and the owner goes on while etcd is away.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use rmi::CancelToken;
use rmi::sync::Mutex;
use rmi_array::{Array, Settings};
use serde_json::{Value, json};

pub struct Election {
    urls: Vec<String>,
    /// Counts the failed calls, so that the next goes to another of those.
    failures: AtomicUsize,
    /// Both in base 64.
    key: String,
    value: String,
    timeout: Duration,
    /// Its id, which etcd's JSON has as text.
    lease: Mutex<Option<Value>>,
}

impl Election {
    pub fn new(urls: &[String], settings: &Settings, pool: &str, node: usize) -> Result<Self> {
        for url in urls {
            ensure!(
                url.starts_with("http://"),
                "write etcd's address as http://HOST:PORT, and not as {url:?}"
            );
        }
        Ok(Self {
            urls: urls
                .iter()
                .map(|it| it.trim_end_matches('/').to_owned())
                .collect(),
            failures: AtomicUsize::new(0),
            key: BASE64.encode(format!("/rmi/array/{pool}/owner")),
            value: BASE64.encode(node.to_string()),
            timeout: settings.timeout,
            lease: Mutex::new(None),
        })
    }

    fn call(&self, method: &str, request: &Value) -> Result<Value> {
        let url = format!(
            "{}/v3/{method}",
            self.urls[self.failures.load(Relaxed) % self.urls.len()]
        );
        let seconds = (self.timeout.as_secs() / 2).max(1);
        let request = minreq::post(&url)
            .with_body(request.to_string())
            .with_timeout(seconds)
            .with_follow_redirects(false);
        let exchange = || {
            let response = rmi::spawn_blocking(|| request.send())
                .join()
                .ok()
                .context("the call did not run")??;
            let reply: Value =
                serde_json::from_slice(response.as_bytes()).context("that is not etcd")?;
            match reply.get("error") {
                Some(error) => bail!("{error}"),
                None => Ok(reply),
            }
        };
        exchange()
            .inspect_err(|_| _ = self.failures.fetch_add(1, Relaxed))
            .with_context(|| format!("could not call {url}"))
    }

    /// Returns a lease that has just been renewed or granted.
    fn renew(&self, lease: &mut Option<Value>) -> Result<Value> {
        // The reply for one that has expired has no time to live.
        if let Some(id) = lease.clone()
            && self.call("lease/keepalive", &json!({ "ID": id }))?["result"]
                .get("TTL")
                .is_some()
        {
            return Ok(id);
        }
        let granted = self.call(
            "lease/grant",
            &json!({ "TTL": self.timeout.as_secs_f64().ceil() as u64 }),
        )?;
        Ok(lease
            .insert(
                granted
                    .get("ID")
                    .context("etcd has granted no lease")?
                    .clone(),
            )
            .clone())
    }

    /// Takes the key if nobody has it, and tells the array whether this node has. That is also so if an earlier
    /// start of this node had it.
    fn vote(&self, array: &Array, insists: bool) -> Result<bool> {
        let mut own = self.lease.lock();
        let lease = self.renew(&mut own)?;
        let put = json!({ "key": self.key, "value": self.value, "lease": lease });
        let is_free = json!({ "key": self.key, "target": "CREATE", "create_revision": 0 });
        let reply = self.call(
            "kv/txn",
            &json!({
                "compare": Vec::from_iter((!insists).then_some(is_free)),
                "success": [{ "request_put": put }],
                "failure": [{ "request_range": { "key": self.key } }],
            }),
        )?;
        let holder = &reply["responses"][0]["response_range"]["kvs"][0];
        let has_won = reply["succeeded"] == true || holder["value"] == *self.value;
        if holder["value"] == *self.value && holder["lease"] != lease {
            self.call("kv/put", &put)?;
        }
        array.set_elected(has_won, self.timeout);
        Ok(has_won)
    }

    /// For the operator, who wants this node to be the owner.
    pub fn seize(&self, array: &Array) {
        if let Err(error) = self.vote(array, true) {
            tracing::warn!("{error:#}");
        }
    }

    fn resign(&self, array: &Array) {
        array.set_elected(false, self.timeout);
        let lease = self.lease.lock().take();
        drop(lease.map(|id| self.call("lease/revoke", &json!({ "ID": id }))));
    }

    /// Takes part until the caller is cancelled.
    pub fn run(&self, array: &Array) {
        let (token, mut is_reachable) = (CancelToken::current(), true);
        // Since when this node has had the key, and has failed to take over.
        let mut failing_since: Option<Instant> = None;
        loop {
            let vote = self.vote(array, false);
            match (&vote, std::mem::replace(&mut is_reachable, vote.is_ok())) {
                (Err(error), true) => {
                    tracing::warn!("there is no automatic failover for now: {error:#}")
                }
                (Ok(_), false) => tracing::info!("etcd answers again"),
                _ => {}
            }
            let is_failing =
                vote.is_ok_and(|has_won| has_won) && !array.is_owner() && array.setback().is_some();
            failing_since = is_failing.then(|| failing_since.unwrap_or_else(rmi::now));
            // It may be cut off from the other nodes, and not from etcd.
            let gives_way = failing_since
                .take_if(|since| rmi::now() - *since > self.timeout)
                .is_some();
            if gives_way {
                self.resign(array);
            }
            if token.wait_timeout(if gives_way {
                self.timeout
            } else {
                self.timeout / 5
            }) {
                return self.resign(array);
            }
        }
    }
}
