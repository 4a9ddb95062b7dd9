//! The simulator's checker through both nodes, whose clients share every sector.

use std::time::Duration;

use rmi::sim::{Checker, Simulation, random};

use crate::pair::*;

fn pause(most_micros: u64) {
    rmi::sleep(Duration::from_micros(random(0..most_micros)));
}

fn scenario() {
    let (sides, checker) = (pair(), Checker::new(0..3 * REGION));
    for _ in 0..4 {
        for side in &sides {
            let checker = checker.clone();
            side.spawn(move |mirror| checker.drive(&*mirror, 2, 30));
        }
        pause(15_000);
        let one = random(0..2) as usize;
        let (side, other) = (&sides[one], &sides[1 - one]);
        let longest = [5_000, 1_200_000][random(0..2) as usize];
        match random(0..5) {
            0 => {
                checker.crash_client(&side.machine, TIMEOUT);
                pause(longest);
                side.start();
            }
            1 => {
                sides.iter().for_each(|it| checker.crash(&it.machine));
                sides.iter().for_each(Side::start);
            }
            2 => {
                side.machine.pause();
                pause(longest);
                side.machine.resume();
            }
            3 => (0..3).for_each(|_| _ = side.machine.reset_connection(&other.machine)),
            _ => drop(side.promote(false)),
        }
        rmi::sleep(2 * TIMEOUT);
        wait_until_mirrored(&sides);
    }
    for side in &sides {
        let checker = checker.clone();
        side.run(move |mirror| checker.verify(mirror));
    }
    assert!(checker.sectors_checked() > 100);
    assert_identical(&sides);
}

#[test]
fn through_crashes_pauses_and_handovers_every_read_keeps_the_contract() {
    let _limit = rmi_testkit::time_limit_of(Duration::from_secs(600));
    let seeds = if cfg!(debug_assertions) { 5 } else { 100 };
    Simulation::new().seeds(0..seeds).check(scenario);
}
