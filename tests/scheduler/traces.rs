//! The dynamic scheduler's decisions, on load traces.

use proptest::prelude::*;
use rmi::scheduler::{Dynamic, Metrics, Scheduler};

use crate::machine::Machine;
use crate::support::*;

const SIZES: [usize; 5] = [1, 2, 8, 40, 128];

/// With every group idle, and on the main core.
fn at_rest(cores: usize, groups: usize) -> Machine {
    let mut machine = Machine::new(cores, groups);
    machine.run(3);
    assert_eq!(
        (machine.places(), machine.awake()),
        (vec![0; groups], vec![0])
    );
    machine
}

#[test]
fn one_saturated_period_spreads_every_group_and_a_calm_gathers_them() {
    let _limit = time_limit();
    for (cores, each) in SIZES.into_iter().flat_map(|cores| [(cores, 1), (cores, 3)]) {
        let mut machine = at_rest(cores, cores * each);
        machine.has_governor = true;
        machine.run(60);
        machine.demands.fill(100.0);
        machine.run(1);
        assert_eq!(machine.asked(), vec![100.0 * each as f64; cores]);
        assert_eq!(
            (machine.throughput(), machine.awake().len()),
            (cores as f64, cores)
        );
        assert_eq!(machine.run(20), 0);
        machine.demands.fill(0.0);
        assert_eq!(machine.run(2), 0);
        machine.run(2);
        assert_eq!(machine.awake(), [0]);
    }
}

#[test]
fn a_moderate_load_takes_few_cores_and_then_nothing_moves() {
    let _limit = time_limit();
    for (demand, most_cores) in [(3.0, 6), (15.0, 32), (30.0, 64), (60.0, 128)] {
        let mut machine = at_rest(128, 128);
        machine.demands.fill(demand);
        machine.run(30);
        assert!(
            machine.awake().len() <= most_cores,
            "{demand}: {:?}",
            machine.awake()
        );
        assert!(machine.asked().iter().all(|&asked| asked <= 80.0));
        assert_eq!(machine.run(100), 0);
    }
}

#[test]
fn a_load_that_comes_and_goes_stops_moving_groups() {
    let _limit = time_limit();
    for (on, off) in [(1, 1), (1, 4), (5, 5), (2, 20), (10, 40)] {
        let mut machine = at_rest(40, 40);
        let mut cycle = || {
            machine.demands.fill(100.0);
            let moves = machine.run(on);
            machine.demands.fill(0.0);
            moves + machine.run(off)
        };
        assert!((0..5).map(|_| cycle()).sum::<usize>() >= 39);
        assert_eq!(
            (0..10).map(|_| cycle()).sum::<usize>(),
            0,
            "{on} on, {off} off"
        );
        machine.run(50);
        assert_eq!(machine.awake(), [0]);
    }
}

#[test]
fn a_load_that_hovers_at_a_limit_does_not_flap() {
    let _limit = time_limit();
    for centre in [20.0, 35.0, 40.0, 47.5] {
        let mut machine = at_rest(4, 2);
        for period in 0..200 {
            machine.demands.fill(centre + [-2.0, 2.0][period / 7 % 2]);
            machine.run(1);
        }
        assert!(machine.moves <= 2, "{centre}: {}", machine.moves);
    }
}

#[test]
fn threads_count_and_a_group_that_cannot_move_stays() {
    let _limit = time_limit();
    let mut machine = Machine::new(4, 4);
    machine.metrics.groups[3].reactors = [3].into();
    (machine.threads[0], machine.demands[1], machine.demands[2]) = (65.0, 10.0, 10.0);
    machine.run(10);
    assert_eq!(
        (machine.places(), machine.awake()),
        (vec![0, 1, 1, 3], vec![0, 1])
    );
    machine.threads[2] = 50.0;
    machine.run(1);
    assert_eq!(machine.awake(), [0, 1, 2]);
    // It shares its core with threads that leave it no room.
    (machine.threads[0], machine.demands[0]) = (100.0, 15.0);
    machine.run(1);
    assert_ne!(machine.places()[0], 0);
}

#[test]
fn groups_whose_threads_follow_them_spread_and_then_stay() {
    let _limit = time_limit();
    for groups in [1, 4] {
        let mut machine = at_rest(8, groups);
        machine.following = 4.0;
        machine.demands.fill(20.0);
        machine.run(1);
        assert_eq!(machine.throughput(), groups as f64);
        machine.run(3);
        assert_eq!((machine.run(100), machine.throughput()), (0, groups as f64));
        // Each is idle by its own time, but two would not fit on a core.
        machine.demands.fill(10.0);
        machine.run(10);
        assert_eq!(machine.run(100), 0);
        assert!(machine.asked().iter().all(|&asked| asked <= 50.0));
    }
}

#[test]
fn spreading_prefers_whole_cores_then_the_groups_node_then_speed() {
    let _limit = time_limit();
    // Two nodes of four cores with two SMT siblings each. The third core of each node is faster.
    let spread = |groups: usize, home: usize| {
        let mut machine = at_rest(16, groups);
        for (cpu, core) in machine.metrics.cores.iter_mut().enumerate() {
            (core.physical_core, core.node) = (cpu % 8, cpu % 8 / 4);
            core.capacity = if cpu % 4 == 2 { 200 } else { 100 };
        }
        machine
            .metrics
            .groups
            .iter_mut()
            .for_each(|group| group.home = home);
        machine.demands.fill(100.0);
        machine.run(1);
        machine.awake()
    };
    assert_eq!(spread(2, 0), [0, 2]);
    assert_eq!(spread(2, 5), [0, 6]);
    assert_eq!(spread(5, 0), [0, 1, 2, 3, 6]);
    assert_eq!(spread(9, 0), [0, 1, 2, 3, 4, 5, 6, 7, 10]);
}

#[test]
fn an_active_group_is_not_gathered_to_another_node() {
    let _limit = time_limit();
    let mut machine = Machine::new(4, 4);
    machine.metrics.cores[2..]
        .iter_mut()
        .for_each(|core| core.node = 1);
    machine.demands = vec![0.0, 25.0, 25.0, 25.0];
    machine.run(10);
    assert_eq!(machine.places(), [0, 0, 2, 2]);
}

#[test]
fn the_limits_are_settings() {
    let _limit = time_limit();
    let awake = |scheduler: Dynamic, demand: f64| {
        let mut machine = at_rest(4, 4);
        machine.scheduler = scheduler;
        machine.demands.fill(demand);
        machine.run(1);
        machine.awake().len()
    };
    assert_eq!(awake(Dynamic::new(), 15.0), 1);
    assert_eq!(awake(Dynamic::new().core_limit(40), 15.0), 2);
    assert_eq!(awake(Dynamic::new().core_busy(55), 15.0), 4);
    assert_mentions(
        Dynamic::new().core_limit(101).check().unwrap_err(),
        &["core_limit is 101"],
    );
    assert_eq!(
        Dynamic::new().balance(&Metrics::default()).moves().count(),
        0
    );
}

#[test]
fn every_core_is_slowed_by_its_own_load_and_holds_its_speed() {
    let _limit = time_limit();
    let mut machine = Machine::new(4, 0);
    (machine.has_governor, machine.threads) = (true, vec![10.0, 0.0, 50.0, 15.0]);
    machine.run(10);
    for _ in 0..10 {
        machine.run(1);
        let speeds = machine
            .metrics
            .cores
            .iter()
            .map(|core| i32::from(core.speed));
        assert!(
            speeds
                .zip([50, 25, 100, 75])
                .all(|(speed, wanted)| (speed - wanted).abs() <= 1)
        );
    }
    machine.threads[1] = 90.0;
    machine.run(1);
    assert_eq!(machine.metrics.cores[1].speed, 100);
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    /// The machine checks the masks and the sleeping cores in each period.
    #[test]
    fn any_steady_load_settles_and_is_served_while_a_core_is_free(
        cores in prop::sample::select(&SIZES[1..]),
        groups in prop::collection::vec((prop_oneof![Just(0.0), 0.0..25.0, 0.0..150.0], any::<u8>()), 1..160),
        threads in prop::collection::vec(prop_oneof![4 => Just(0.0), 1 => 0.0..100.0], 128),
        has_governor: bool,
    ) {
        let _limit = time_limit();
        let mut machine = Machine::new(cores, groups.len());
        for (group, (_, mask)) in machine.metrics.groups.iter_mut().zip(&groups) {
            let is_allowed = |&at: &usize| at == group.home || *mask > 64 || mask >> (at % 6) & 1 == 1;
            group.reactors = (0..cores).filter(is_allowed).collect();
        }
        machine.has_governor = has_governor;
        machine.run(5);
        machine.demands = groups.iter().map(|it| it.0).collect();
        machine.threads = threads[..cores].to_vec();
        machine.run(150);
        prop_assert_eq!(machine.run(60), 0);
        let asked = machine.asked();
        for (at, _) in asked.iter().enumerate().filter(|&(_, &asked)| asked > 100.0) {
            let is_here = |&it: &usize| machine.places()[it] == at && machine.demands[it] > 1.0;
            let could_leave = |&it: &usize| machine.metrics.groups[it].reactors.iter().any(|&to| asked[to] == 0.0);
            prop_assert!((0..groups.len()).filter(is_here).filter(could_leave).count() <= 1);
        }
    }
}
