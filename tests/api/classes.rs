use std::cell::RefCell;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use rmi::sync::{Barrier, IVar, queue};
use rmi::{Builder, Class, ClassBuilder, Error, Handle, Priority};

use crate::support::*;

fn build(class: ClassBuilder) -> Class {
    class.build(&Handle::current()).unwrap()
}

fn of(class: &Class) -> Builder {
    Builder::new().class(class)
}

#[test]
fn a_cap_holds_over_all_reactors_and_leaves_other_work_alone() {
    run(3, || {
        let requests = build(Class::builder("requests").cap(3));
        let (alive, all_three, release) = (AtomicUsize::new(0), Barrier::new(3), IVar::new());
        rmi::scope(|s| {
            for n in 0..300 {
                let request = of(&requests).reactor(n % 3).spawn_scoped(s, || {
                    assert!(alive.fetch_add(1, SeqCst) < 3);
                    release.read();
                    all_three.wait();
                    alive.fetch_sub(1, SeqCst);
                });
                request.unwrap();
            }
            yield_until(|| alive.load(SeqCst) == 3);
            let refused = of(&requests).try_spawn(|| ()).unwrap_err();
            assert!(matches!(refused.error(), Error::ClassFull { cap: 3, .. }));
            s.spawn(|| release.write(()).unwrap());
        });
    });
}

#[test]
fn a_reserve_serves_its_class_when_the_pool_is_full_and_returns_with_it() {
    run_with(builder(2).max_threads(4), || {
        let heartbeats = build(Class::builder("heartbeats").reserve(1));
        let (release, released) = queue::bounded::<()>(0);
        let wait = || {
            let released = released.clone();
            rmi::try_spawn(move || released.recv()).map_err(drop)
        };
        let _fillers = [wait().unwrap(), wait().unwrap()];
        assert!(wait().is_err());
        for _ in 0..10 {
            assert_eq!(of(&heartbeats).spawn(|| 1).unwrap().join().unwrap(), 1);
        }
        drop(heartbeats);
        yield_until(|| wait().is_ok());
        drop(release);
    });
}

#[test]
fn high_priority_starts_and_wakes_ahead_of_earlier_work() {
    run(1, || {
        let urgent = build(Class::builder("urgent").priority(Priority::High));
        let (order, go) = (rmi::sync::Mutex::new(Vec::new()), IVar::new());
        let work = |name: &'static str| {
            order.lock().push(name);
            go.read();
            order.lock().push(name);
        };
        let position = |from| order.lock()[from..].iter().position(|&name| name == "high");
        rmi::scope(|s| {
            (0..200).for_each(|_| drop(s.spawn(|| work("normal"))));
            of(&urgent).spawn_scoped(s, || work("high")).unwrap();
            yield_until(|| order.lock().len() == 201);
            go.write(()).unwrap();
        });
        assert!(position(0) <= Some(1) && position(201) <= Some(1));
    });
}

#[test]
fn busy_high_priority_work_does_not_starve_the_rest() {
    run(1, || {
        let urgent = build(Class::builder("urgent").priority(Priority::High));
        let stop = AtomicBool::new(false);
        let (sender, receiver) = queue::bounded(0);
        rmi::scope(|s| {
            let stop = &stop;
            let ping = move || while !stop.load(SeqCst) && sender.send(()).is_ok() {};
            of(&urgent).spawn_scoped(s, ping).unwrap();
            of(&urgent)
                .spawn_scoped(s, || receiver.iter().count())
                .unwrap();
            rmi::sleep(SHORT);
            s.spawn(|| stop.store(true, SeqCst));
        });
    });
}

#[test]
fn classes_take_turns_at_a_full_pool() {
    run_with(builder(1).max_threads(2), || {
        let classes = ["a", "b"].map(|name| build(Class::builder(name)));
        let order = std::rc::Rc::new(RefCell::new(String::new()));
        let threads = classes
            .iter()
            .flat_map(|class| vec![class; 600])
            .map(|class| {
                let (order, name) = (order.clone(), class.name().to_owned());
                of(class).spawn_local(move || order.borrow_mut().push_str(&name))
            });
        for thread in threads.collect::<Vec<_>>() {
            thread.unwrap().join().unwrap();
        }
        assert_mentions(&order.borrow()[..400], &["a", "b"]);
    });
}

#[test]
fn a_class_that_waits_for_itself_is_reported_by_name() {
    let _limit = time_limit();
    let (builder, reports) = reporting(builder(1));
    let runtime = builder.build().unwrap();
    let layer = Class::builder("layer").cap(1).build(runtime.handle());
    let layer = layer.unwrap();
    let nested = of(&layer);
    of(&layer)
        .spawn(|| nested.spawn(|| ()).unwrap().join())
        .unwrap();
    assert_mentions(
        reports.recv().unwrap(),
        &["class `layer`, capped at 1", "its cap"],
    );
    assert!(runtime.shutdown(SHORT).is_err());
}

#[test]
fn impossible_classes_are_refused() {
    let other = builder(1).build().unwrap();
    run_with(builder(1).max_threads(8), || {
        let refusal = |class: ClassBuilder| class.build(&Handle::current()).unwrap_err();
        assert_mentions(refusal(Class::builder("c").cap(0)), &["cap is 0"]);
        assert_mentions(
            refusal(Class::builder("c").cap(1).reserve(2)),
            &["reserve of 2"],
        );
        assert_mentions(refusal(Class::builder("c").reserve(8)), &["max_threads"]);
        let class = build(Class::builder("mine").reserve(7));
        let foreign = of(&class).runtime(other.handle()).spawn(|| ());
        assert_mentions(foreign.unwrap_err(), &["`mine`", "another runtime"]);
    });
}
