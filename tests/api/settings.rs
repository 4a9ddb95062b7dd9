use rmi::{Error, Runtime};

use crate::support::*;

#[test]
fn bad_settings_name_their_cause() {
    let _limit = time_limit();
    let default = Runtime::builder;
    for (builder, cause) in [
        (default().cores([]), "no cores"),
        (default().cores([9999]), "CPU 9999 is absent or not allowed"),
        (default().cores(0..), "is absent or not allowed"),
        (default().cores([affinity()[0]; 2000]), "at most 1024"),
        (
            default().stack_size(100),
            "stack_size is 100, but must be at least 16384",
        ),
        (default().stack_size(usize::MAX), "at most 16 GiB"),
        (default().max_threads(0), "max_threads is 0"),
        (default().max_threads(usize::MAX), "address space"),
        (
            default().max_blocking_threads(0),
            "max_blocking_threads is 0",
        ),
    ] {
        assert_mentions(builder.build().unwrap_err(), &[cause]);
    }
}

#[test]
fn the_defaults_and_the_errors_come_from_the_allowed_cpus() {
    let _limit = time_limit();
    let all = affinity();
    assert_eq!(Runtime::new().unwrap().handle().cores(), all);
    let last = all[all.len() - 1];
    let confined = std::thread::spawn(move || {
        set_affinity(last);
        assert_eq!(Runtime::new().unwrap().block_on(affinity), [last]);
        Runtime::builder().cores([usize::from(last == 0)]).build()
    });
    let error = confined.join().unwrap().unwrap_err();
    assert_mentions(&error, &[&format!("the allowed CPUs are {last}")]);
    assert!(matches!(error, Error::CoreNotAllowed { allowed, .. } if allowed == [last]));
}

#[test]
fn a_runtime_built_on_a_reactor_is_not_confined_to_its_core() {
    let all = affinity();
    run(1, || {
        assert_eq!(Runtime::new().unwrap().handle().cores(), all)
    });
}

#[test]
fn a_failed_start_names_the_call_and_leaves_no_os_thread() {
    rmi_testkit::alone(|| {
        let os_threads = || std::fs::read_dir("/proc/self/task").unwrap().count();
        let before = os_threads();
        rmi_testkit::kernel::without(libc::SYS_eventfd2);
        assert_mentions(builder(2).build().unwrap_err(), &["eventfd for reactor 0"]);
        yield_until(|| os_threads() == before);
    });
}
