//! `mirror target`: the volume as a bdev, which SPDK's targets export.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::sync::{Arc, Weak};

use rmi::signal::{Signal, Signals};
use rmi::spdk::rpc::MethodResult;
use rmi::spdk::{self, Registration, Spdk};
use rmi::sync::Mutex;
use rmi_mirror::Mirror;
use serde::{Deserialize, Serialize};

static NODES: Mutex<BTreeMap<String, Weak<Mirror>>> = Mutex::new(BTreeMap::new());

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Create {
    name: String,
    node: crate::node::Options,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Delete {
    name: String,
}

fn create(params: Create) -> MethodResult<String> {
    let mirror = params.node.start().map_err(|error| format!("{error:#}"))?;
    let registration = Registration::new(&params.name).saved_as("bdev_mirror_create", &params);
    let node = Arc::downgrade(&mirror);
    stop_waiting_at_a_signal(&mirror)?;
    registration.register(mirror)?;
    NODES.lock().insert(params.name.clone(), node);
    Ok(params.name)
}

fn delete(Delete { name }: Delete) -> MethodResult<()> {
    let node = NODES.lock().remove(&name);
    node.iter().for_each(stop_waiting);
    Ok(spdk::unregister(&name)?)
}

/// Or else the last flush of a node without an owner would hold up its removal.
fn stop_waiting(node: &Weak<Mirror>) {
    node.upgrade().inspect(|node| node.stop_waiting());
}

fn stop_waiting_at_a_signal(mirror: &Arc<Mirror>) -> MethodResult<()> {
    let hangup = Some(Signal::Hangup).filter(|hangup| !hangup.is_ignored());
    let signals = Signals::new(
        [Signal::Interrupt, Signal::Terminate]
            .into_iter()
            .chain(hangup),
    )?;
    let (thread, node) = (
        rmi::Builder::new().name("signals".into()),
        Arc::downgrade(mirror),
    );
    let watch = move || drop(signals.wait().inspect(|_| stop_waiting(&node)));
    thread.cancel_token(&mirror.life()).spawn(watch)?;
    Ok(())
}

pub fn main(arguments: Vec<String>) -> ExitCode {
    let builder = Spdk::builder()
        .rpc_method("bdev_mirror_create", create)
        .rpc_method("bdev_mirror_delete", delete);
    spdk::target::main_with(
        builder,
        ["mirror target".to_owned()].into_iter().chain(arguments),
    )
}
