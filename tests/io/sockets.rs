//! TCP and Unix sockets.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rmi::io::is_cancellation;
use rmi::net::{Shutdown, TcpListener, TcpStream, UnixDatagram, UnixListener, UnixStream};
use rmi::poller::{self, Activity};
use rmi::{Builder, CancelToken};

use crate::support::*;

fn tcp_pair() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let (server, peer) = listener.accept().unwrap();
    assert_eq!(peer, client.local_addr().unwrap());
    (client, server)
}

fn byte(mut from: impl Read) -> io::Result<u8> {
    let mut byte = [0];
    from.read_exact(&mut byte).map(|()| byte[0])
}

#[test]
fn threads_of_one_reactor_pass_more_than_the_kernel_buffers() {
    run(1, || {
        let sent = Vec::from_iter((0..8u32 << 20).map(|index| (index % 251) as u8));
        let ((client, server), mut echoed) = (tcp_pair(), Vec::new());
        rmi::scope(|s| {
            s.spawn(move || io::copy(&mut &server, &mut &server).unwrap());
            s.spawn(|| {
                (&client).write_all(&sent).unwrap();
                client.shutdown(Shutdown::Write).unwrap();
            });
            (&client).read_to_end(&mut echoed).unwrap();
        });
        assert!(echoed == sent);
    });
}

#[test]
fn hundreds_of_clients_are_served_at_once_by_name_and_by_path() {
    run(2, || {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("socket");
        let (tcp, unix) = (
            TcpListener::bind("localhost:0").unwrap(),
            UnixListener::bind(&path).unwrap(),
        );
        let port = tcp.local_addr().unwrap().port();
        let all_connected = rmi::sync::Barrier::new(200);
        let ask = |stream: &mut dyn Write, number: u8| {
            all_connected.wait();
            stream.write_all(&[number]).unwrap();
        };
        rmi::scope(|s| {
            for number in 0..100 {
                let (path, ask) = (&path, &ask);
                s.spawn(move || {
                    ask(
                        &mut TcpStream::connect(("localhost", port)).unwrap(),
                        number,
                    )
                });
                s.spawn(move || ask(&mut UnixStream::connect(path).unwrap(), number + 100));
            }
            let over_tcp = Vec::from_iter(tcp.incoming().take(100).map(|it| s.spawn(|| byte(it?))));
            let over_unix =
                Vec::from_iter(unix.incoming().take(100).map(|it| s.spawn(|| byte(it?))));
            let answers = over_tcp.into_iter().chain(over_unix);
            let mut numbers = Vec::from_iter(answers.map(|it| it.join().unwrap().unwrap()));
            numbers.sort_unstable();
            assert_eq!(numbers, Vec::from_iter(0..200));
        });
    });
}

#[test]
fn vectored_calls_and_peek_move_the_right_bytes() {
    run(1, || {
        let (mut one, mut other) = UnixStream::pair().unwrap();
        let many = vec![IoSlice::new(b"ab"); 2000];
        assert_eq!(one.write_vectored(&many).unwrap(), 2048);
        let (mut front, mut back) = ([0; 1], [0; 4]);
        assert_eq!((other.peek(&mut back).unwrap(), &back), (4, b"abab"));
        let mut parts = [IoSliceMut::new(&mut front), IoSliceMut::new(&mut back)];
        assert_eq!(other.read_vectored(&mut parts).unwrap(), 5);
        assert_eq!((&front, &back), (b"a", b"baba"));
        assert_eq!(one.read(&mut []).unwrap(), 0);
    });
}

fn timeouts_expire_and_lose_nothing() {
    let (mut client, server) = tcp_pair();
    let clone = server.try_clone().unwrap();
    clone.set_read_timeout(Some(SHORT)).unwrap();
    assert_eq!(server.read_timeout().unwrap(), Some(SHORT));
    assert_eq!(byte(&server).unwrap_err().kind(), ErrorKind::TimedOut);
    client.write_all(&[7]).unwrap();
    server.set_read_timeout(Some(Duration::MAX)).unwrap();
    assert_eq!(byte(&clone).unwrap(), 7);

    client.set_write_timeout(Some(SHORT)).unwrap();
    let error = io::copy(&mut io::repeat(1), &mut client).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut);
    let error = client.set_read_timeout(Some(Duration::ZERO)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    assert_eq!(
        listener.accept_timeout(SHORT).unwrap_err().kind(),
        ErrorKind::TimedOut
    );
}

#[test]
fn timeouts_expire_on_a_thread() {
    run(1, timeouts_expire_and_lose_nothing);
}

#[test]
fn timeouts_expire_on_an_os_thread() {
    let _limit = time_limit();
    timeouts_expire_and_lose_nothing();
}

#[test]
fn a_connect_is_refused_or_times_out() {
    run(1, || {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        rustix::net::listen(&listener, 0).unwrap();
        let mut queued = Vec::new();
        let error = loop {
            match TcpStream::connect_timeout(&address, 10 * SHORT) {
                Ok(stream) => queued.push(stream),
                Err(error) => break error,
            }
        };
        assert_eq!(error.kind(), ErrorKind::TimedOut);
        // A connected socket's port has no listener, and no other test can take it.
        let nobody = queued[0].local_addr().unwrap();
        assert_eq!(
            TcpStream::connect(nobody).unwrap_err().kind(),
            ErrorKind::ConnectionRefused
        );
        assert_eq!(
            TcpStream::connect("no port").unwrap_err().kind(),
            ErrorKind::InvalidInput
        );
    });
}

#[test]
fn a_unix_connect_waits_for_room_in_the_queue() {
    run(1, || {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("socket");
        let listener = UnixListener::bind(&path).unwrap();
        rustix::net::listen(&listener, 0).unwrap();
        let _first = UnixStream::connect(&path).unwrap();
        let second = rmi::spawn_local(|| UnixStream::connect(path));
        settle();
        assert!(!second.is_finished());
        listener.accept().unwrap();
        second.join().unwrap().unwrap();
    });
}

#[test]
fn cancellation_ends_every_kind_of_wait() {
    run(2, || {
        let ((_quiet, stream), token) = (UnixStream::pair().unwrap(), CancelToken::new());
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        token.run(|| {
            rmi::scope(|s| {
                let waits = [
                    s.spawn_local(|| byte(&stream).map(drop)),
                    s.spawn_on(1, || byte(&stream).map(drop)),
                    s.spawn_blocking(|| byte(&stream).map(drop)),
                    s.spawn_local(|| (&stream).write_all(&vec![0; 8 << 20])),
                    s.spawn_local(|| listener.accept().map(drop)),
                ];
                rmi::sleep(SHORT);
                token.cancel();
                for wait in waits {
                    let error = wait.join().unwrap().unwrap_err();
                    assert!(is_cancellation(&error) && error.kind() != ErrorKind::Interrupted);
                }
            });
        });
    });
}

#[test]
fn a_cancelled_thread_reads_nothing_but_can_say_goodbye() {
    run(1, || {
        let ((mut one, mut other), token) = (UnixStream::pair().unwrap(), CancelToken::new());
        other.write_all(&[1]).unwrap();
        token.cancel();
        token.run(|| {
            assert!(is_cancellation(&byte(&one).unwrap_err()));
            one.write_all(&[2]).unwrap();
        });
        assert_eq!((byte(&one).unwrap(), byte(&other).unwrap()), (1, 2));
    });
}

#[test]
fn a_shutdown_ends_a_thread_that_waits_for_a_client() {
    let _limit = time_limit();
    let runtime = builder(1).build().unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let server = runtime.spawn(move || listener.accept().map(drop));
    runtime.block_on(settle);
    runtime.shutdown(LONG).unwrap();
    assert!(is_cancellation(&server.join().unwrap().unwrap_err()));
}

#[test]
fn a_socket_moves_between_reactors_and_os_threads_that_sleep() {
    run_with(builder(3).idle_poll(Duration::ZERO), || {
        let (near, far) = UnixStream::pair().unwrap();
        let echo = std::thread::spawn(move || io::copy(&mut &far, &mut &far).unwrap());
        for round in 0..200u8 {
            // Each reactor goes on watching, and hears of bytes that are not for it.
            let reactor = usize::from(round / 40 % 3);
            let trip = || (&near).write_all(&[round]).and_then(|()| byte(&near));
            assert_eq!(
                rmi::scope(|s| s.spawn_on(reactor, trip).join())
                    .unwrap()
                    .unwrap(),
                round
            );
        }
        drop(near);
        assert_eq!(echo.join().unwrap(), 200);
    });
}

#[test]
fn a_socket_is_watched_again_after_events_that_nobody_wanted() {
    run(1, || {
        let ((mut one, other), (_quiet, idle)) =
            (UnixStream::pair().unwrap(), UnixStream::pair().unwrap());
        rmi::spawn_local(move || byte(idle));
        rmi::scope(|s| {
            for _ in 0..3 {
                let reader = s.spawn_local(|| byte(&other));
                settle();
                one.write_all(&[1]).unwrap();
                assert_eq!(reader.join().unwrap().unwrap(), 1);
                for _ in 0..40 {
                    one.write_all(&[2]).unwrap();
                    rmi::sleep(Duration::from_micros(100));
                    assert_eq!(byte(&other).unwrap(), 2);
                }
            }
        });
    });
}

#[test]
fn a_reused_descriptor_and_a_round_trip_through_std_are_watched_afresh() {
    rmi_testkit::alone(|| {
        run(1, || {
            let mut numbers = Vec::new();
            for _ in 0..4 {
                let (mut one, mut other) = UnixStream::pair().unwrap();
                numbers.push(other.as_raw_fd());
                for _ in 0..2 {
                    let reader = rmi::spawn_local(move || (byte(&other).unwrap(), other));
                    settle();
                    one.write_all(&[5]).unwrap();
                    let (read, back) = reader.join().unwrap();
                    assert_eq!(read, 5);
                    other = UnixStream::from_std(back.into_std()).unwrap();
                }
            }
            assert_eq!(numbers[2], numbers[3]);
        });
    });
}

#[test]
fn busy_threads_do_not_starve_sockets_nor_a_busy_socket_them() {
    run(1, || {
        let (mut one, other) = UnixStream::pair().unwrap();
        let reader = rmi::spawn_local(move || (byte(&other), other));
        settle();
        one.write_all(&[1]).unwrap();
        yield_until(|| reader.is_finished());

        let (other, has_run) = (reader.join().unwrap().1, Arc::new(AtomicBool::new(false)));
        let theirs = Arc::clone(&has_run);
        rmi::spawn_local(move || theirs.store(true, SeqCst));
        while !has_run.load(SeqCst) {
            one.write_all(&[1]).unwrap();
            byte(&other).unwrap();
        }
    });
}

#[test]
fn closing_the_other_end_wakes_readers_and_writers() {
    run(1, || {
        let (one, other) = UnixStream::pair().unwrap();
        rmi::scope(|s| {
            let reader = s.spawn(|| byte(&one));
            let writer = s.spawn(|| io::copy(&mut io::repeat(0), &mut &one));
            rmi::sleep(SHORT);
            drop(other);
            assert!(reader.join().unwrap().is_err());
            let kind = writer.join().unwrap().unwrap_err().kind();
            assert!(matches!(
                kind,
                ErrorKind::BrokenPipe | ErrorKind::ConnectionReset
            ));
        });
    });
}

#[test]
fn datagrams_keep_their_bounds_and_wait_for_room() {
    run(1, || {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("socket");
        let receiver = UnixDatagram::bind(&path).unwrap();
        let (connected, loose) = (
            UnixDatagram::unbound().unwrap(),
            UnixDatagram::unbound().unwrap(),
        );
        connected.connect(&path).unwrap();
        rmi::spawn(move || {
            (0..1000).for_each(|_| assert_eq!(connected.send(b"ab").unwrap(), 2));
            (0..1000).for_each(|_| assert_eq!(loose.send_to(b"abc", &path).unwrap(), 3));
        });
        rmi::sleep(SHORT);
        let lengths = (0..2000).map(|_| receiver.recv(&mut [0; 9]).unwrap());
        assert_eq!(Vec::from_iter(lengths), [[2; 1000], [3; 1000]].concat());
    });
}

#[test]
fn a_poller_may_use_a_socket_only_without_parking() {
    run(1, || {
        let (_quiet, stream) = UnixStream::pair().unwrap();
        let (sender, findings) = rmi::sync::queue::unbounded();
        let _poller = poller::every_turn("reader", move || {
            let refusal = panic_of(|| byte(&stream));
            stream.set_nonblocking(true).unwrap();
            sender
                .try_send((refusal, byte(&stream).unwrap_err().kind()))
                .unwrap();
            Activity::Done
        });
        let (refusal, kind) = findings.recv().unwrap();
        assert_mentions(refusal, &["UnixStream::read", "scheduler context"]);
        assert_eq!(kind, ErrorKind::WouldBlock);
    });
}

#[test]
fn clean_up_tasks_of_a_shutdown_still_have_files_and_sockets() {
    let _limit = time_limit();
    let (runtime, (sender, saved)) = (builder(2).build().unwrap(), rmi::sync::queue::unbounded());
    runtime.block_on(|| {
        let file = rmi::fs::File::from(tempfile::tempfile().unwrap());
        file.sync_data().unwrap();
        let mut work = Some(move || {
            let (mut one, _other) = UnixStream::pair().unwrap();
            let outcome = one
                .write_all(b"bye")
                .and(file.write_all_at(b"state", 0))
                .and(file.sync_data());
            sender.send(outcome).unwrap();
        });
        let on_drop = OnDrop(move || drop(Builder::new().spawn(work.take().unwrap())));
        let poll = move || (&on_drop, Activity::Idle).1;
        poller::every(LONG, "saver", poll).detach();
    });
    runtime.shutdown(LONG).unwrap();
    saved.recv().unwrap().unwrap();
}

#[test]
fn a_shutdown_ends_a_parked_call_on_every_kind_of_socket() {
    fn after_shutdown<S: std::os::fd::AsFd + Sync, R: Send>(
        socket: &S,
        call: impl Fn(&S) -> std::io::Result<R> + Sync,
    ) -> [Result<R, ErrorKind>; 2] {
        let call = || call(socket).map_err(|error| error.kind());
        let parked = rmi::scope(|s| {
            let parked = s.spawn(call);
            settle();
            rustix::net::shutdown(socket, rustix::net::Shutdown::Both).unwrap();
            parked.join().unwrap()
        });
        [parked, call()]
    }
    run(1, || {
        let folder = tempfile::tempdir().unwrap();
        let refused = [Err(ErrorKind::InvalidInput); 2];
        let unix = UnixListener::bind(folder.path().join("socket")).unwrap();
        assert_eq!(after_shutdown(&unix, |it| it.accept().map(drop)), refused);

        let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = TcpStream::connect(tcp.local_addr().unwrap()).unwrap();
        let _server = tcp.accept().unwrap();
        assert_eq!(
            after_shutdown(&client, |mut it| it.read(&mut [0])),
            [Ok(0); 2]
        );
        assert_eq!(after_shutdown(&tcp, |it| it.accept().map(drop)), refused);

        let (stream, _peer) = UnixStream::pair().unwrap();
        assert_eq!(
            after_shutdown(&stream, |mut it| it.read(&mut [0])),
            [Ok(0); 2]
        );
        let (stream, _peer) = UnixStream::pair().unwrap();
        let fill = |mut it: &UnixStream| it.write_all(&vec![0; 16 << 20]);
        assert_eq!(
            after_shutdown(&stream, fill),
            [Err(ErrorKind::BrokenPipe); 2]
        );

        let (datagram, _peer) = UnixDatagram::pair().unwrap();
        assert_eq!(
            after_shutdown(&datagram, |it| it.recv(&mut [0])),
            [Ok(0); 2]
        );
        let (datagram, _peer) = UnixDatagram::pair().unwrap();
        let recv_from = |it: &UnixDatagram| Ok(it.recv_from(&mut [0])?.0);
        assert_eq!(after_shutdown(&datagram, recv_from), [Ok(0); 2]);
        let (datagram, _peer) = UnixDatagram::pair().unwrap();
        let fill = |it: &UnixDatagram| (0..).try_for_each(|_| it.send(&[0]).map(drop));
        assert_eq!(
            after_shutdown(&datagram, fill),
            [Err(ErrorKind::BrokenPipe); 2]
        );
    });
}

#[test]
fn a_shutdown_of_one_direction_ends_a_write_to_a_full_unix_socket() {
    fn assert_broken(write: impl Fn() -> io::Result<usize> + Sync, shut_down: impl FnOnce()) {
        let fill = || {
            std::iter::repeat_with(&write)
                .find_map(Result::err)
                .unwrap()
                .kind()
        };
        let kinds = std::thread::scope(|os| {
            rmi::scope(|s| {
                let (green, plain) = (s.spawn(fill), os.spawn(fill));
                rmi::sleep(SHORT * 5);
                shut_down();
                [green.join().unwrap(), plain.join().unwrap()]
            })
        });
        assert_eq!(kinds, [ErrorKind::BrokenPipe; 2]);
    }
    run(1, || {
        use std::net::Shutdown::{Read, Write};
        let block = &vec![0; 32 << 10];
        let (near, _far) = UnixStream::pair().unwrap();
        assert_broken(|| (&near).write(block), || near.shutdown(Write).unwrap());
        let (near, far) = UnixStream::pair().unwrap();
        assert_broken(|| (&near).write(block), || far.shutdown(Read).unwrap());
        let (near, _far) = UnixDatagram::pair().unwrap();
        assert_broken(|| near.send(block), || near.shutdown(Write).unwrap());
    });
}

#[test]
fn a_loop_around_a_socket_that_never_parks_lets_a_neighbour_run() {
    run(1, || {
        let (mut near, mut far) = UnixStream::pair().unwrap();
        near.set_nonblocking(true).unwrap();
        rmi::spawn(move || far.write_all(&[7]));
        let mut byte = [0];
        while near.read(&mut byte).is_err() {}
        assert_eq!(byte, [7]);
    });
}
