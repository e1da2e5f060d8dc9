//! The guesser and the planner, against a simulated target, drafter and clock.

mod remembering;
mod restoring;
mod rivals;
mod simulation;

use blockdraft_verify::{Draft, Lattice, Planner, Sampling, Shape, Source, Tree};

use crate::simulation::{CPU, DEPTH, World, auto, cold_planner, run, run_from, speculation};

#[test]
fn the_planned_width_is_within_a_twentieth_of_the_best_fixed_one() {
    for (row_cost, skill) in [(0.01, 3.0), (0.04, 1.3), (0.1, 2.0), (0.3, 3.0)] {
        let world = [World { row_cost, skill, ..CPU }];
        let fixed = [2, 3, 4, 6, 8, 12, 16, 24, 32]
            .map(|width| run(&world, speculation(Some(width), Shape::Tree, true), 3000).speed);
        let planned = run(&world, auto(), 3000).speed;
        assert!(
            fixed.iter().all(|fixed| planned > 0.95 * fixed),
            "{world:?}: {planned} and {fixed:?}"
        );
    }
}

#[test]
fn the_price_of_experts_is_learned_whatever_the_first_guess() {
    for (expert_cost, guess) in [(0.7, 0.7), (0.7, 0.1), (0.1, 0.7)] {
        let world = [World { expert_cost, row_cost: 0.03, ..CPU }];
        let fixed = [2, 3, 4, 8, 16]
            .map(|width| run(&world, speculation(Some(width), Shape::Tree, true), 2000).speed);
        let planner = cold_planner(CPU).with_experts(guess, 32.0);
        let planned = run_from(planner, &world, auto(), 2000).speed;
        let best = fixed.into_iter().fold(1.0, f32::max);
        assert!(planned > 0.95 * best, "{expert_cost}, {guess}: {planned} and {fixed:?}");
    }
}

#[test]
fn a_useless_drafter_is_dropped_within_a_short_reply() {
    let outcome = run(&[World { skill: 0.0, ..CPU }], auto(), 128);
    assert!(outcome.speed > 0.98, "{}", outcome.speed);
}

#[test]
fn a_dear_drafter_is_skipped_but_still_probed() {
    let outcome = run(&[World { draft_cost: 4.0, ..CPU }], auto(), 6000);
    assert!(outcome.speed > 0.98, "{}", outcome.speed);
    assert!(outcome.drafting() > 0.0 && outcome.drafting() < 0.02, "{}", outcome.drafting());
}

#[test]
fn rows_that_cost_a_pass_each_are_not_taken() {
    let outcome = run(&[World { row_cost: 1.0, ..CPU }], auto(), 1000);
    assert!(outcome.speed > 0.97, "{}", outcome.speed);
}

#[test]
fn stalls_at_the_start_do_not_turn_speculation_off() {
    for copies in [false, true] {
        let speed = |stalls| run(&[World { stalls, copies, ..CPU }], auto(), 2000).speed;
        let calm = speed(CPU.stalls);
        for stalls in [1, 2, 3, 6, 20].into_iter().flat_map(|n| [2.0, 4.0, 30.0].map(|by| (n, by)))
        {
            let share = speed(stalls) / calm;
            assert!(share > 0.95, "stalls {stalls:?}, copies {copies}: {share}");
        }
    }
}

#[test]
fn a_copy_runs_far_past_the_block_without_the_drafter() {
    let outcome = run(&[World { copies: true, row_cost: 0.05, ..CPU }], auto(), 2000);
    assert!(outcome.width(0) > 32.0 && outcome.drafting() < 0.5, "{}", outcome.width(0));
    let last = &outcome.steps.last().unwrap().1[0];
    assert_eq!(last.sources[DEPTH + 10], Source::Lookup);
}

#[test]
fn sequences_share_the_rows_by_what_each_would_gain() {
    let copying = World { copies: true, ..CPU };
    let (alone, crowd) = (run(&[CPU], auto(), 500), run(&[CPU; 16], auto(), 500));
    assert!(crowd.width(0) < 0.6 * alone.width(0), "{} and {}", crowd.width(0), alone.width(0));
    assert!(crowd.speed > 0.99, "{}", crowd.speed);
    let mixed = run(&[CPU, copying], auto(), 500);
    assert!(mixed.width(1) > 4.0 * mixed.width(0), "{} and {}", mixed.width(0), mixed.width(1));
}

#[test]
fn a_card_gets_whole_tiles_of_rows() {
    let outcome = run(&[World { row_cost: 0.02, row_step: 8, ..CPU }], auto(), 500);
    let is_whole = |_, drafts: &[Draft]| f32::from(drafts[0].tree.width().is_multiple_of(8));
    assert!(outcome.lately(is_whole) > 0.95, "{}", outcome.lately(is_whole));
}

#[test]
fn expectations_come_to_match_what_is_accepted() {
    for skill in [0.7, 3.7] {
        let world = World { skill, row_cost: 0.0, draft_cost: 0.0, ..CPU };
        let outcome = run(&[world], speculation(Some(8), Shape::Tree, false), 6000);
        let expected = outcome.lately(|_, drafts| drafts[0].expected);
        assert!((expected / outcome.speed - 1.0).abs() < 0.08, "{expected} and {}", outcome.speed);
    }
}

#[test]
fn a_tree_holds_the_likeliest_paths_and_a_chain_the_best_edges() {
    let mut lattice = Lattice::new();
    lattice.push(vec![10, 11, 12], [0.6, 0.399, 0.001].map(f32::ln).to_vec());
    let edges = [[0.45, 0.549, 0.001], [0.989, 0.01, 0.001], [0.5, 0.5, 0.0]];
    lattice.push(vec![20, 21, 22], edges.as_flattened().iter().map(|p: &f32| p.ln()).collect());
    let cut = |width, shape| {
        let mut planner = Planner::new(100, 1).with_drafter(2, true);
        let settings = speculation(Some(width), shape, false);
        let mut guesser = planner.guesser(&[5], &Sampling::default(), settings);
        guesser.offer(lattice.clone());
        planner.plan(&[&guesser]).remove(0).tree
    };
    let mut expected = Tree::chain(&[5, 10]);
    for (parent, token) in [(0, 11), (2, 20), (1, 21)] {
        expected.push(parent, token);
    }
    assert_eq!(cut(5, Shape::Tree), expected);
    assert_eq!(cut(99, Shape::Tree).width(), 12);
    assert_eq!(cut(5, Shape::Chain), Tree::chain(&[5, 10, 21]));
}

#[test]
fn scores_that_are_not_numbers_give_no_guess() {
    let mut planner = Planner::new(100, 1).with_drafter(1, true);
    let mut guesser = planner.guesser(&[5], &Sampling::default(), auto());
    for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        let mut lattice = Lattice::new();
        lattice.push(vec![1, 2], vec![bad; 2]);
        guesser.offer(lattice);
        assert!(!planner.plan(&[&guesser])[0].sources.contains(&Source::Neural));
        guesser.advance(&[1]);
    }
    assert!(planner.plan(&[&guesser])[0].expected.is_finite());
}
