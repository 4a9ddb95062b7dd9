//! Chores for sockets, files, NBD and RDMA.

use std::io::{ErrorKind, Read, Write};
use std::time::Duration;

use rmi::block::MemoryDevice;
use rmi::io::{IoBuf, is_cancellation};
use rmi::nbd::{Listener, Server};
use rmi::net::{TcpListener, UnixStream};
use rmi::rdma::{Node, RemoteBuf, Transport};
use rmi_testkit::nbd::Client;

use crate::threads::{a_moment, any_reactor};

const LONG: Duration = Duration::from_secs(50);

fn noise() -> IoBuf {
    let mut bytes = IoBuf::new(512 << fastrand::u8(..8));
    fastrand::fill(&mut bytes);
    bytes
}

pub fn echo() {
    let (mut near, far) = UnixStream::pair().unwrap();
    let echo = rmi::spawn_on(any_reactor(), move || std::io::copy(&mut &far, &mut &far));
    let (sent, mut back) = (noise(), [0; 512]);
    near.set_read_timeout(Some(a_moment() + Duration::from_nanos(1)))
        .unwrap();
    assert_eq!(
        near.read(&mut back).unwrap_err().kind(),
        ErrorKind::TimedOut
    );
    near.set_read_timeout(None).unwrap();
    for part in sent.chunks(512) {
        near.write_all(part).unwrap();
        near.read_exact(&mut back).unwrap();
        assert_eq!(back, part);
    }
    drop(near);
    assert_eq!(echo.join().unwrap().unwrap(), sent.len() as u64);
}

pub fn write_a_file() {
    let (file, written) = (rmi::fs::File::from(tempfile::tempfile().unwrap()), noise());
    let mut back = IoBuf::new(written.len());
    file.write_all_at(&written, 0).unwrap();
    rmi::scope(|s| drop(s.spawn_on(any_reactor(), || file.read_exact_at(&mut back, 0).unwrap())));
    assert!(*back == *written);
}

/// The client leaves with a request in flight.
pub fn serve_a_disk() {
    let folder = tempfile::tempdir().unwrap();
    let server = Server::builder()
        .export("", MemoryDevice::new(1 << 20, 512).unwrap())
        .start(Listener::bind(format!("unix:{}/nbd", folder.path().display())).unwrap())
        .unwrap();
    let uri = server.uri("");
    let client = rmi::spawn_blocking(move || {
        let (mut client, written) = (Client::connect(&uri), noise());
        assert_eq!(client.write(512, &written), 0);
        assert!(client.read(512, written.len()).unwrap() == *written);
        client.send(&rmi_testkit::nbd::request(
            rmi_testkit::nbd::READ,
            1,
            0,
            1 << 19,
        ));
    });
    client.join().unwrap();
    server.shutdown(LONG).unwrap();
}

/// The server is dropped with a call in flight.
pub fn join_two_nodes() {
    // Each link leaves a port in TIME_WAIT, and there are only so many.
    if fastrand::u8(..4) > 0 {
        return echo();
    }
    let settings = Node::builder()
        .transport(Transport::Tcp)
        .peer_timeout(LONG)
        .receive_slots(32);
    let runtime = rmi::Handle::current();
    let server = settings
        .clone()
        .listen("127.0.0.1:0")
        .build(&runtime)
        .unwrap();
    let client = settings.build(&runtime).unwrap();
    let fetch = server.serve(1, |request| {
        let remote = RemoteBuf::from_bytes(&request)?;
        let mut bytes = IoBuf::new(remote.len());
        request.peer().read(&remote, 0, &mut bytes)?;
        Ok(bytes.to_vec())
    });
    fetch.unwrap();
    let (peer, lent) = (client.connect(server.local_addrs()[0]).unwrap(), noise());
    let ask = |remote: &RemoteBuf| {
        assert!(*peer.call(1, &remote.to_bytes()).unwrap() == *lent);
        let _abandoned = peer.start_call(1, &remote.to_bytes());
        rmi::sleep(a_moment());
        drop(server);
    };
    client.with_readable(&lent, ask).unwrap();
}

pub fn wait_for_the_shutdown() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    assert!(is_cancellation(&listener.accept().unwrap_err()));
}
