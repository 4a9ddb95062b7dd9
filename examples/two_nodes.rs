//! One node asks the other to fetch a page of its memory, with a call and an RDMA read.
//!
//! `two_nodes listen HOST:PORT` and `two_nodes connect HOST:PORT` are the two sides. With no
//! arguments it is both. Beyond loopback, give both the same `CLUSTER_KEY`.

use rmi::io::IoBuf;
use rmi::rdma::{Node, NodeBuilder, RemoteBuf};

const FETCH: u16 = 1;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let runtime = rmi::Runtime::new()?;
    let settings = std::env::var("CLUSTER_KEY")
        .iter()
        .fold(Node::builder(), NodeBuilder::key);

    let listen = |address: &str| {
        let node = settings.clone().listen(address).build(runtime.handle())?;
        node.serve(FETCH, |request| {
            let remote = RemoteBuf::from_bytes(&request)?;
            let mut page = IoBuf::new(8192);
            request.peer().read(&remote, 0, &mut page)?;
            Ok(format!(
                "fetched {} bytes, of which the first is {}",
                page.len(),
                page[0]
            )
            .into())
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
        let (peer, page) = (node.connect(address)?, [42; 8192]);
        let reply = node.with_readable(&page, |remote| peer.call(FETCH, &remote.to_bytes()))??;
        println!("{peer} {}", String::from_utf8_lossy(&reply));
        Ok::<_, rmi::rdma::Error>(())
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
