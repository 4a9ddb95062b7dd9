//! The floor of the tcp transport: two pinned threads that spin on bare sockets.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Instant;

const ROUND_TRIPS: usize = 50_000;

fn receive(mut socket: &TcpStream, mut room: &mut [u8]) {
    while !room.is_empty() {
        match socket.read(room) {
            Ok(count @ 1..) => room = &mut room[count..],
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            other => panic!("the other end has gone: {other:?}"),
        }
    }
}

/// The median for 64 bytes, in nanoseconds. The runtime only pins the threads, which never park.
pub fn half_round_trip() -> f64 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let near = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let far = listener.accept().unwrap().0;
    for socket in [&near, &far] {
        socket
            .set_nodelay(true)
            .and(socket.set_nonblocking(true))
            .unwrap();
    }
    let runtime = rmi::Runtime::new().unwrap();
    runtime.handle().spawn_on(1, move || {
        let mut message = [0; 64];
        for _ in 0..ROUND_TRIPS {
            receive(&far, &mut message);
            (&far).write_all(&message).unwrap();
        }
    });
    let timed = runtime.handle().spawn_on(0, move || {
        let (mut message, mut last) = ([0; 64], Instant::now());
        Vec::from_iter((0..ROUND_TRIPS).map(|_| {
            (&near).write_all(&message).unwrap();
            receive(&near, &mut message);
            let before = std::mem::replace(&mut last, Instant::now());
            last - before
        }))
    });
    let mut times = timed.join().unwrap();
    times.sort_unstable();
    times[ROUND_TRIPS / 2].as_nanos() as f64 / 2.0
}
