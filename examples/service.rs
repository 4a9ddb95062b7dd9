//! The shape of a service: capped requests, a heartbeat that they cannot crowd out, sharded
//! counters, and a clean shutdown.

use std::cell::Cell;
use std::time::Duration;

use rmi::sync::queue::{self, select};
use rmi::{Builder, CancelToken, Class, PerReactor, Priority};

fn heartbeat() {
    let (ticks, stop) = (
        queue::tick(Duration::from_millis(10)),
        CancelToken::current(),
    );
    loop {
        select! {
            recv(ticks) -> _ => println!("alive"),
            recv(stop) -> () => return println!("stopping"),
        }
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let runtime = rmi::Runtime::new()?;
    let requests = Class::builder("requests").cap(64).build(runtime.handle())?;
    let heartbeats = Class::builder("heartbeats")
        .priority(Priority::High)
        .reserve(1)
        .build(runtime.handle())?;
    Builder::new()
        .name("heartbeat".into())
        .class(&heartbeats)
        .spawn(heartbeat)?;

    let served = PerReactor::for_runtime(runtime.handle(), |_| Cell::new(0));
    let serve = || {
        rmi::sleep(Duration::from_millis(2));
        served.with(|count| count.set(count.get() + 1));
    };
    runtime.handle().scope(|s| {
        (0..1000).try_for_each(|_| {
            Builder::new()
                .class(&requests)
                .spawn_scoped(s, serve)
                .map(drop)
        })
    })?;
    println!("served by each reactor: {:?}", served.into_vec());

    Ok(runtime.shutdown(Duration::from_secs(5))?)
}
