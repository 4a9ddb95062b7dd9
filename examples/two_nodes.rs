//! One node calls a typed service on the other, which fetches a page of its memory with an RDMA read.
//!
//! `two_nodes listen HOST:PORT` and `two_nodes connect HOST:PORT` are the two sides. With no
//! arguments it is both. Beyond loopback, give both the same `CLUSTER_KEY`.

use rmi::rdma::{Node, NodeBuilder, Service};

/// Describes the page of this number, which is the request's bulk data.
const DESCRIBE: Service<u64, String, String> = Service::new(1, "describe");

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let runtime = rmi::Runtime::new()?;
    let settings = std::env::var("CLUSTER_KEY")
        .iter()
        .fold(Node::builder(), NodeBuilder::key);

    let listen = |address: &str| {
        let node = settings.clone().listen(address).build(runtime.handle())?;
        node.provide(DESCRIBE, |number, call| {
            let (len, first) = (
                call.data().len(),
                call.data().first().ok_or("the page is empty")?,
            );
            Ok(format!(
                "fetched page {number}: {len} bytes, of which the first is {first}"
            ))
        })?;
        println!(
            "listening on {} with {}",
            node.local_addrs()[0],
            node.transport()
        );
        Ok::<_, rmi::rdma::Error>(node)
    };
    let connect = |address: &str| {
        let node = settings.clone().build(runtime.handle())?;
        let peer = node.peer(address)?;
        println!(
            "{peer} {}",
            DESCRIBE.with(&7).data(&[42; 8192]).call(&peer)?
        );
        Ok::<_, Box<dyn std::error::Error>>(())
    };

    match &Vec::from_iter(std::env::args().skip(1))[..] {
        [] => connect(&listen("127.0.0.1:0")?.local_addrs()[0].to_string())?,
        [side, address] if side == "connect" => connect(address)?,
        [side, address] if side == "listen" => listen(address)?
            .events()
            .iter()
            .for_each(|event| println!("{event:?}")),
        _ => return Err("usage: two_nodes [listen HOST:PORT | connect HOST:PORT]".into()),
    }
    Ok(())
}
