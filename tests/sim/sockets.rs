//! `rmi::net` in a simulation.

use std::io::{ErrorKind, Read, Write};
use std::time::Duration;

use rmi::net::{Shutdown, TcpListener, TcpStream, UnixListener, UnixStream};
use rmi::sim::{Machine, Simulation};

const SECOND: Duration = Duration::from_secs(1);

fn check(main: fn()) {
    let _limit = rmi_testkit::time_limit();
    Simulation::new().seeds(0..10).check(main);
}

/// Starts a server that echoes to each client, and connects to it.
fn echo(server: &Machine) -> TcpStream {
    server.start(2, || {
        for client in TcpListener::bind("0.0.0.0:7")
            .unwrap()
            .incoming()
            .map_while(Result::ok)
        {
            rmi::spawn(move || std::io::copy(&mut &client, &mut &client));
        }
    });
    rmi::sleep(SECOND);
    TcpStream::connect("server:7").unwrap()
}

fn read_error(mut client: &TcpStream) -> ErrorKind {
    client.read(&mut [0]).unwrap_err().kind()
}

#[test]
fn a_stream_keeps_its_order_its_bandwidth_and_its_half_close() {
    check(|| {
        let server = Machine::new("server");
        server.set_bandwidth(&Machine::main(), Some(1 << 20));
        let (client, began) = (echo(&server), rmi::now());
        assert_eq!(client.peer_addr().unwrap(), (server.address(), 7).into());
        let (sent, mut echoed) = (
            Vec::from_iter((0..1 << 20).map(|it: u32| (it % 251) as u8)),
            Vec::new(),
        );
        rmi::scope(|s| {
            s.spawn(|| {
                (&client)
                    .write_all(&sent)
                    .and_then(|()| client.shutdown(Shutdown::Write))
                    .unwrap()
            });
            let mut first = [9; 2];
            assert_eq!((client.peek(&mut first).unwrap(), first), (2, [0, 1]));
            (&client).read_to_end(&mut echoed).unwrap();
        });
        assert!(echoed == sent && (SECOND..2 * SECOND).contains(&(rmi::now() - began)));
        assert_eq!(
            (&client).write(&[0]).unwrap_err().kind(),
            ErrorKind::BrokenPipe
        );
    });
}

#[test]
fn a_partition_delays_and_a_reset_or_a_restart_ends_a_connection() {
    check(|| {
        let (server, main) = (Machine::new("server"), Machine::main());
        let mut client = echo(&server);
        client.set_read_timeout(Some(SECOND)).unwrap();
        main.partition(&server);
        client.write_all(&[5]).unwrap();
        assert_eq!(read_error(&client), ErrorKind::TimedOut);
        assert_eq!(
            TcpStream::connect("server:7").unwrap_err().kind(),
            ErrorKind::TimedOut
        );
        main.heal(&server);
        assert_eq!(client.read(&mut [0; 2]).unwrap(), 1);
        assert!(main.reset_connection(&server));
        assert_eq!(read_error(&client), ErrorKind::ConnectionReset);

        let client = TcpStream::connect(("server", 7)).unwrap();
        client.set_read_timeout(Some(SECOND)).unwrap();
        server.crash();
        assert_eq!(read_error(&client), ErrorKind::TimedOut);
        drop(echo(&server));
        assert_eq!(read_error(&client), ErrorKind::ConnectionReset);
    });
}

#[test]
fn a_writer_waits_for_its_reader_and_learns_that_it_has_gone() {
    check(|| {
        let (mut near, far) = UnixStream::pair().unwrap();
        near.set_write_timeout(Some(SECOND)).unwrap();
        assert_eq!(
            near.write_all(&vec![0; 1 << 20]).unwrap_err().kind(),
            ErrorKind::TimedOut
        );
        let writer = rmi::spawn(move || near.write_all(&[0]).unwrap_err().kind());
        rmi::sleep(SECOND / 2);
        far.shutdown(Shutdown::Both).unwrap();
        assert_eq!(writer.join().unwrap(), ErrorKind::BrokenPipe);
    });
}

#[test]
fn loopback_and_unix_sockets_belong_to_one_machine() {
    check(|| {
        let other = Machine::new("other");
        let (tcp, unix) = (
            TcpListener::bind("127.0.0.1:7").unwrap(),
            UnixListener::bind("/run/a.sock").unwrap(),
        );
        assert_eq!(
            UnixListener::bind("/run/./a.sock").unwrap_err().kind(),
            ErrorKind::AddrInUse
        );
        let refusals = other.start(1, || {
            let errors = [
                TcpStream::connect("main:7").unwrap_err(),
                UnixStream::connect("/run/a.sock").unwrap_err(),
            ];
            errors.map(|it| it.kind())
        });
        assert_eq!(refusals.join().unwrap(), [ErrorKind::ConnectionRefused; 2]);
        assert!(
            TcpStream::connect("example.org:7")
                .unwrap_err()
                .to_string()
                .contains("no machine")
        );
        let client = TcpStream::connect("localhost:7").unwrap();
        assert_eq!(tcp.accept().unwrap().1, client.local_addr().unwrap());
        let client = UnixStream::connect("/run/a.sock").unwrap();
        assert!(unix.accept().unwrap().1.is_unnamed());
        assert_eq!(
            client.peer_addr().unwrap().as_pathname(),
            Some("/run/a.sock".as_ref())
        );
        assert!(!std::path::Path::new("/run/a.sock").exists());
    });
}
