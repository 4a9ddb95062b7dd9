//! Shows that the campaigns of the journal and the mirror find bugs. `build.rs` makes the copies that they
//! run on here, and lists the bugs.
#![cfg(test)]

use std::cell::Cell;
use std::time::Duration;

use rmi::sim::Simulation;

include!(concat!(env!("OUT_DIR"), "/copies.rs"));

#[allow(dead_code, reason = "the campaign uses a part")]
#[path = "../../../tests/api/support.rs"]
mod support;

/// What the journal takes from its own crate.
mod block {
    pub use rmi::block::*;

    pub mod info {
        pub fn invalid(message: String) -> super::Error {
            super::Error::new(super::ErrorKind::InvalidInput, message)
        }
    }
}

// All of a simulation runs on one OS thread.
std::thread_local!(static PLANTED: Cell<&'static str> = const { Cell::new("") });

fn is_planted(bug: &str) -> bool {
    PLANTED.get() == bug
}

/// Some seed under 1,000 fails with the bug, and passes without it.
fn assert_found(bug: &'static str, scenario: fn()) {
    let _limit = rmi_testkit::time_limit_of(Duration::from_secs(600));
    let run = |seed, planted| {
        Simulation::new().run(seed, move || {
            PLANTED.set(planted);
            scenario();
        })
    };
    let failure = (0..1000).find_map(|seed| run(seed, bug).err());
    let failure = failure.expect("the bug has survived 1,000 seeds");
    println!("seed {} finds it: {}", failure.seed, failure.cause);
    run(failure.seed, "").unwrap();
}

mod campaign {
    use crate::mirror_campaigns::{contract_campaign, mishap_campaign, power_campaign};

    fn journal() {
        crate::journal_campaign::crash_again_and_again(None);
    }

    macro_rules! find {
        ($($bug:ident: $scenario:expr,)+) => {$(
            #[test]
            fn $bug() {
                crate::assert_found(stringify!($bug), $scenario);
            }
        )+};
    }

    find! {
        acknowledges_before_the_flush: journal,
        reuses_space_before_its_release_is_durable: journal,
        replays_an_earlier_lap: journal,
        accepts_a_torn_batch: journal,
        tries_a_failed_flush_again: journal,
        acknowledges_before_the_second_copy_has_the_write: power_campaign::scenario,
        flushes_only_one_copy: power_campaign::scenario,
        lets_overlapping_writes_overtake: contract_campaign::scenario,
        writes_before_the_dirty_map_is_durable: power_campaign::scenario,
        forgets_that_it_went_on_alone: power_campaign::scenario,
        trusts_its_label_after_a_restart: mishap_campaign::scenario,
    }
}
