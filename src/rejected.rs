//! Programs that must not compile (invariant 10). Those that a user should know of are with their types.
//!
//! A task and its result are `Send` and `'static`.
//!
//! ```compile_fail,E0277
//! let rc = std::rc::Rc::new(0);
//! rmi::spawn(move || drop(rc));
//! ```
//!
//! ```compile_fail,E0277
//! rmi::spawn_blocking(|| std::rc::Rc::new(0));
//! ```
//!
//! ```compile_fail,E0373
//! let local = 0;
//! rmi::spawn_local(|| local + 1);
//! ```
//!
//! What another reactor borrows is `Sync`.
//!
//! ```compile_fail,E0277
//! let cell = std::cell::Cell::new(0);
//! rmi::scope(|s| drop(s.spawn(|| cell.set(1))));
//! ```
//!
//! ```compile_fail,E0277
//! let cell = std::cell::Cell::new(0);
//! rmi::Handle::current().block_on(|| cell.set(1));
//! ```
//!
//! A scope does not escape, and its lifetime does not shrink.
//!
//! ```compile_fail,E0521
//! let mut kept = None;
//! rmi::scope(|s| kept = Some(s));
//! ```
//!
//! ```compile_fail,E0521
//! let mut kept = None;
//! rmi::scope(|s| kept = Some(s.spawn(|| ())));
//! ```
//!
//! ```compile_fail,E0597
//! rmi::scope(|s| {
//!     let gone = 0;
//!     let borrowed = &gone;
//!     s.spawn_local(move || *borrowed);
//! });
//! ```
//!
//! A scoped result that is not `Send` stays on its reactor.
//!
//! ```compile_fail,E0277
//! rmi::scope(|s| {
//!     let handle = s.spawn_local(|| std::rc::Rc::new(0));
//!     s.spawn(move || drop(handle));
//! });
//! ```
//!
//! Shards are made and dropped elsewhere, and only those that are `Sync` are seen from elsewhere.
//!
//! ```compile_fail,E0277
//! let shards = rmi::PerReactor::new(|_| std::rc::Rc::new(0));
//! rmi::scope(|s| drop(s.spawn(|| shards.len())));
//! ```
//!
//! ```compile_fail,E0277
//! rmi::PerReactor::new(|_| std::cell::Cell::new(0)).iter();
//! ```
//!
//! A poller's handle stays on its reactor, and a group's pollers move.
//!
//! ```compile_fail,E0277
//! let poller = rmi::poller::every_turn("", || rmi::poller::Activity::Idle);
//! rmi::spawn(move || drop(poller));
//! ```
//!
//! ```compile_fail,E0277
//! let rc = std::rc::Rc::new(rmi::poller::Activity::Idle);
//! let _ = rmi::poller::PollGroup::builder("", move || *rc);
//! ```
//!
//! A thread-local is lent only for the call.
//!
//! ```compile_fail,E0521
//! rmi::thread_local!(static KEY: u8 = 0);
//! let mut kept = None;
//! KEY.with(|value| kept = Some(value));
//! ```
//!
//! Only what is `Send` passes between OS threads.
//!
//! ```compile_fail,E0277
//! let (sender, _) = rmi::sync::queue::unbounded::<std::rc::Rc<u8>>();
//! rmi::spawn(move || drop(sender));
//! ```
//!
//! ```compile_fail,E0277
//! let (_, receiver) = rmi::sync::spsc::bounded::<std::rc::Rc<u8>>(1);
//! rmi::spawn(move || drop(receiver));
//! ```
//!
//! ```compile_fail,E0277
//! let (writer, _) = rmi::sync::oneshot::<std::rc::Rc<u8>>();
//! rmi::spawn(move || drop(writer));
//! ```
//!
//! ```compile_fail,E0277
//! let rcu = rmi::sync::Rcu::new(std::rc::Rc::new(0));
//! rmi::spawn(move || drop(rcu));
//! ```
//!
//! A shared `IVar` or `Rcu` lends its value to all, so that is `Sync`. It also takes the value from one
//! OS thread and drops it on another, so that is `Send`.
//!
//! ```compile_fail,E0277
//! fn shared<T: Sync>() {}
//! shared::<rmi::sync::IVar<std::cell::Cell<u8>>>();
//! ```
//!
//! ```compile_fail,E0277
//! fn shared<T: Sync>() {}
//! shared::<rmi::sync::IVar<std::sync::MutexGuard<u8>>>();
//! ```
//!
//! ```compile_fail,E0277
//! fn shared<T: Sync>() {}
//! shared::<rmi::sync::Rcu<std::cell::Cell<u8>>>();
//! ```
//!
//! ```compile_fail,E0277
//! fn shared<T: Sync>() {}
//! shared::<rmi::sync::Rcu<std::sync::MutexGuard<u8>>>();
//! ```
//!
//! A `LocalIVar` and a read guard stay on their reactor.
//!
//! ```compile_fail,E0277
//! fn shared<T: Sync>() {}
//! shared::<rmi::sync::LocalIVar<u8>>();
//! ```
//!
//! ```compile_fail,E0277
//! fn sent<T: Send>() {}
//! sent::<rmi::sync::RwLockReadGuard<u8>>();
//! ```
//!
//! What can be written through is invariant.
//!
//! ```compile_fail,E0597
//! let cell = rmi::sync::IVar::<&'static u8>::new();
//! let short = 0;
//! let _ = cell.write(&short);
//! ```
//!
//! ```compile_fail,E0597
//! let rcu = rmi::sync::Rcu::<&'static u8>::new(&0);
//! let short = 0;
//! rcu.store(&short);
//! ```
//!
//! ```compile_fail,E0597
//! let (sender, _receiver) = rmi::sync::queue::unbounded::<&'static u8>();
//! let short = 0;
//! let _ = sender.send(&short);
//! ```
//!
//! ```compile_fail,E0597
//! let (sender, _receiver) = rmi::sync::spsc::bounded::<&'static u8>(1);
//! let short = 0;
//! let mut sender: rmi::sync::spsc::Sender<&u8> = sender;
//! let _ = sender.send(&short);
//! ```
//!
//! An `Rcu` outlives its readers.
//!
//! ```compile_fail,E0505
//! let rcu = rmi::sync::Rcu::new(0);
//! let guard = rcu.read();
//! drop(rcu);
//! assert_eq!(*guard, 0);
//! ```
//!
//! The seams between the crates are out of reach.
//!
//! ```compile_fail,E0432
//! use rmi::sync::raw;
//! ```
//!
//! ```compile_fail,E0624
//! let _ = rmi::Runtime::builder().build_with(|_: &[usize], _: &[usize], _| Ok(Vec::new()));
//! ```
