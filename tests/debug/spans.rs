//! `tracing`'s spans follow their threads.

use tracing::info_span;

use crate::support::*;

#[test]
fn a_threads_spans_are_its_own_across_parks() {
    let log = rmi_testkit::alone(|| {
        tracing_subscriber::fmt()
            .with_writer(std::io::stderr)
            .without_time()
            .with_target(false)
            .init();
        run(1, || {
            rmi::scope(|s| {
                for id in 0..2 {
                    s.spawn(move || {
                        let _request = info_span!("request", id).entered();
                        rmi::yield_now();
                        info_span!("step").in_scope(|| {
                            rmi::sleep(SHORT);
                            tracing::info!("inside {id}");
                        });
                        rmi::yield_now();
                        tracing::info!("after {id}");
                    });
                }
                settle();
                tracing::info!("neighbour");
            });
        });
    });
    assert_mentions(
        log,
        &[
            "INFO neighbour",
            "INFO request{id=0}:step: inside 0",
            "INFO request{id=1}:step: inside 1",
            "INFO request{id=0}: after 0",
            "INFO request{id=1}: after 1",
        ],
    );
}
