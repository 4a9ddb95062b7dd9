//! `Handle::dump`.

use std::hint::black_box;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use rmi::debug::{Dump, ThreadInfo, ThreadState};
use rmi::poller::{self, Activity};
use rmi::sync::{IVar, Mutex, queue};
use rmi::{Builder, Handle};

use crate::support::*;

#[inline(never)]
pub fn await_the_answer(answer: &IVar<u32>) -> u32 {
    black_box(*answer.read())
}

#[inline(never)]
pub fn hold_the_core(is_held: &AtomicBool) {
    while black_box(is_held).load(SeqCst) {}
}

#[inline(never)]
fn keep_yielding(is_over: &AtomicBool) {
    yield_until(|| is_over.load(SeqCst));
    black_box(());
}

#[inline(never)]
fn use_stack() {
    black_box(&mut [1u8; 40 << 10]);
}

fn named<'a>(dump: &'a Dump, name: &str) -> &'a ThreadInfo {
    let found = dump
        .threads
        .iter()
        .find(|it| it.name.as_deref() == Some(name));
    found.unwrap_or_else(|| panic!("no `{name}` in:\n{dump}"))
}

fn calls(dump: &Dump, thread: &ThreadInfo) -> String {
    let frames = dump.backtraces[thread.backtrace.unwrap()].iter();
    Vec::from_iter(frames.map(ToString::to_string)).join("\n")
}

pub fn dump_when(is_ready: impl Fn(&Dump) -> bool) -> Dump {
    std::iter::repeat_with(|| Handle::current().dump().unwrap())
        .find(is_ready)
        .unwrap()
}

fn parked(dump: &Dump) -> usize {
    dump.threads
        .iter()
        .filter(|it| it.state == ThreadState::Parked)
        .count()
}

#[test]
fn a_dump_says_what_each_thread_waits_for_and_where() {
    run(2, || {
        let (answer, lock, is_over) = (&IVar::new(), &Mutex::new(()), &AtomicBool::new(false));
        let (_sender, never) = queue::bounded::<()>(0);
        rmi::scope(|s| {
            let _release = OnDrop(|| {
                is_over.store(true, SeqCst);
                answer.write(7).unwrap();
            });
            let on = |reactor, name: &str| Builder::new().name(name.to_owned()).reactor(reactor);
            on(1, "reader")
                .spawn_scoped(s, || (lock.lock(), use_stack(), await_the_answer(answer)).2)
                .unwrap();
            on(0, "timed")
                .spawn_scoped(s, || {
                    while !is_over.load(SeqCst) {
                        _ = never.recv_timeout(SHORT * 20)
                    }
                })
                .unwrap();
            on(1, "yielder")
                .spawn_scoped(s, || keep_yielding(is_over))
                .unwrap();
            s.spawn_blocking(|| await_the_answer(answer));
            rmi::sleep(SHORT * 30);
            let dump = dump_when(|it| parked(it) == 4 && it.stuck_reactors.is_empty());
            let reader = named(&dump, "reader");
            assert_eq!(
                (
                    reader.reactor,
                    reader.waits_for.as_deref(),
                    reader.has_deadline
                ),
                (Some(1), Some("IVar::read"), false)
            );
            assert!(
                [
                    &reader.spawned_at,
                    reader.parked_at.as_ref().unwrap(),
                    &reader.locks[0]
                ]
                .iter()
                .all(|it| it.starts_with(file!()))
            );
            assert!(reader.parked_seconds.unwrap() > 0.0);
            assert!((40 << 10..reader.stack_bytes).contains(&reader.peak_stack_bytes));
            assert_mentions(calls(&dump, reader), &["await_the_answer"]);
            // A release build may have no line tables.
            assert!(!cfg!(debug_assertions) || calls(&dump, reader).contains("dumps.rs:"));
            assert!(!calls(&dump, reader).contains("corosensei"), "{dump}");
            assert!(named(&dump, "timed").has_deadline);
            assert_eq!(named(&dump, "yielder").state, ThreadState::Ready);
            assert_mentions(calls(&dump, named(&dump, "yielder")), &["keep_yielding"]);
            assert_mentions(
                &dump,
                &[
                    "5 thread(s)",
                    "on a spawn_blocking helper",
                    "holds a lock taken at",
                ],
            );
        });
    });
}

#[test]
fn a_full_pool_of_like_threads_is_one_group_and_goes_on_afterwards() {
    run(2, || {
        let answer = &IVar::new();
        rmi::scope(|s| {
            let start = |n: usize| {
                Builder::new()
                    .name(format!("w\x1b[2J\n{n}"))
                    .spawn_scoped(s, || await_the_answer(answer))
                    .unwrap()
            };
            let workers = Vec::from_iter((0..16_390).map(start));
            let is_full = |it: &Dump| parked(it) == 16_384 && it.stuck_reactors.is_empty();
            // The first such dump may have counted the tasks before the last thread started.
            dump_when(is_full);
            let dump = dump_when(is_full);
            answer.write(7).unwrap();
            assert!(dump.threads.iter().all(|it| it.backtrace.is_some()));
            let text = dump.to_string();
            assert_mentions(
                &text,
                &[
                    "7 waiting task(s)",
                    "16383 x 'w\\u{1b}[2J\\n",
                    "other names on reactor 0-1",
                ],
            );
            assert!(
                text.lines().count() < 60 && !text.contains('\x1b'),
                "{text}"
            );
            assert!(workers.into_iter().all(|it| it.join().unwrap() == 7));
        });
    });
}

#[test]
fn tasks_that_wait_for_a_full_pool_are_counted_though_none_starts() {
    run_with(builder(1).max_threads(1), || {
        settle();
        (0..8).for_each(|_| drop(rmi::spawn(|| ())));
        settle();
        assert_eq!(Handle::current().dump().unwrap().waiting_tasks, 8);
    });
}

#[test]
fn a_stuck_reactor_shows_what_holds_it() {
    static IS_HELD: AtomicBool = AtomicBool::new(true);
    run_with(builder(3).stall_limit(None), || {
        let answer = &IVar::new();
        rmi::scope(|s| {
            let on = |name: &str| Builder::new().name(name.to_owned()).reactor(1);
            on("victim")
                .spawn_scoped(s, || await_the_answer(answer))
                .unwrap();
            on("hog")
                .spawn_scoped(s, || hold_the_core(&IS_HELD))
                .unwrap();
            s.spawn_on(2, || {
                poller::every_turn("slow", || (hold_the_core(&IS_HELD), Activity::Done).1).detach()
            });
            let is_traced =
                |it: &&ThreadInfo| it.state == ThreadState::Running && it.backtrace.is_some();
            let are_held = |it: &Dump| {
                it.stuck_reactors == [1, 2] && it.threads.iter().filter(is_traced).count() == 2
            };
            // The first such dump may have begun before the victim did.
            dump_when(are_held);
            let dump = dump_when(are_held);
            IS_HELD.store(false, SeqCst);
            answer.write(7).unwrap();
            for name in ["hog", "slow"] {
                assert_mentions(calls(&dump, named(&dump, name)), &["hold_the_core"]);
            }
            let victim = named(&dump, "victim");
            assert_eq!(
                (victim.waits_for.as_deref(), victim.backtrace),
                (Some("IVar::read"), None)
            );
        });
    });
}

#[test]
fn dumps_disturb_nothing_while_threads_come_and_go() {
    let (_limit, is_over) = (time_limit(), &AtomicBool::new(false));
    let runtime = builder(2).build().unwrap();
    runtime.handle().scope(|s| {
        for _ in 0..8 {
            s.spawn(|| {
                while !is_over.load(SeqCst) {
                    let (sender, receiver) = queue::bounded(0);
                    rmi::spawn(move || (0..10).try_for_each(|n| sender.send(n)));
                    assert_eq!(receiver.iter().sum::<u32>(), 45);
                }
            });
        }
        let most = (0..3)
            .map(|_| runtime.handle().dump().unwrap().threads.len())
            .max();
        is_over.store(true, SeqCst);
        assert!(most > Some(0));
    });
    runtime.shutdown(LONG).unwrap();
    let after = runtime.handle().dump().unwrap();
    assert_eq!((after.threads.len(), after.stuck_reactors.len()), (0, 0));
}
