//! Choosing between two drafters.

use std::time::Duration;

use blockdraft_verify::{Planner, Sampling, Shape, Speculation, Timing};

use crate::simulation::{DEPTH, VOCAB, accepted, auto, lattice, speculation};

/// A drafter's skill, as in a `World`, and its cost in passes of one row.
type Drafter = (f32, f32);

fn planner(drafters: usize) -> Planner {
    let planner = Planner::new(VOCAB as usize, 1).with_drafter(DEPTH, true);
    if drafters == 2 { planner.with_rival(DEPTH, true) } else { planner }
}

/// The speed against plain decoding of `tokens` after a prompt of `context`, and the last leader.
fn reply(
    planner: &mut Planner,
    drafters: &[Drafter],
    (context, tokens): (usize, usize),
    speculation: Speculation,
) -> (f32, usize) {
    let mut rng = fastrand::Rng::with_seed(context as u64);
    let text = Vec::from_iter((0..context + tokens + 99).map(|_| rng.u32(..VOCAB)));
    let mut guesser = planner.guesser(&text[..context], &Sampling::default(), speculation);
    let (mut done, mut time, mut leader) = (context, 0.0, 0);
    while done < context + tokens {
        leader = planner.choose_drafter(&mut [&mut guesser]);
        let depths = [planner.draft_depth(&[&guesser]), planner.rival_depth()];
        let (truth, mut costs) = (&text[done..], [0.0; 3]);
        if depths[0] > 0 {
            guesser.offer(lattice(&truth[..depths[0]], drafters[leader].0));
            costs[0] = drafters[leader].1;
        }
        if depths[1] > 0 {
            guesser.offer_rival(lattice(&truth[..depths[1]], drafters[1 - leader].0));
            costs[1] = drafters[1 - leader].1;
        }
        let tree = planner.plan(&[&guesser]).remove(0).tree;
        let count = 1 + accepted(&tree, truth);
        guesser.advance(&truth[..count]);
        costs[2] = 1.0 + 0.05 * (tree.width() - 1) as f32;
        let mut timing = Timing::default();
        [timing.draft, timing.rival_draft, timing.verify] =
            costs.map(|cost| Duration::from_secs_f32(0.01 * cost * (0.9 + 0.2 * rng.f32())));
        planner.record(timing);
        planner.judge(&mut guesser);
        (done, time) = (done + count, time + costs.iter().sum::<f32>());
    }
    planner.retire(guesser);
    ((done - context) as f32 / time, leader)
}

/// The first is the better at short contexts, and the second at long ones.
const SHORT: (usize, [Drafter; 2]) = (300, [(3.0, 0.15), (2.0, 0.2)]);
const LONG: (usize, [Drafter; 2]) = (9000, [(1.2, 0.15), (2.0, 0.2)]);

#[test]
fn each_length_of_context_gets_the_drafter_that_is_faster_there() {
    let mut both = planner(2);
    for (best, (context, drafters)) in [(0, SHORT), (1, LONG), (0, SHORT), (1, LONG)] {
        let (speed, leader) = reply(&mut both, &drafters, (context, 700), auto());
        let (alone, _) = reply(&mut planner(1), &drafters[best..], (context, 700), auto());
        assert!(leader == best && speed > 0.93 * alone, "at {context}: {speed} and {alone}");
    }
}

#[test]
fn a_rival_takes_over_from_a_drafter_that_is_useless_or_dear() {
    for first in [(0.0, 0.1), (2.5, 3.0)] {
        let drafters = [first, (2.0, 0.2)];
        let (speed, leader) = reply(&mut planner(2), &drafters, (300, 2000), auto());
        let (alone, _) = reply(&mut planner(1), &drafters[1..], (300, 2000), auto());
        assert!(leader == 1 && speed > 0.93 * alone, "{first:?}: {speed} and {alone}");
    }
}

#[test]
fn two_useless_drafters_cost_little() {
    let (speed, _) = reply(&mut planner(2), &[(0.0, 0.2); 2], (300, 700), auto());
    assert!(speed > 0.97, "{speed}");
}

#[test]
fn the_leaders_are_remembered_but_a_fixed_width_takes_the_first() {
    let (mut earlier, mut later) = (planner(2), planner(2));
    for (context, drafters) in [SHORT, LONG] {
        reply(&mut earlier, &drafters, (context, 500), auto());
    }
    later.restore(&earlier.learned().to_string().parse().unwrap());
    let fixed = speculation(Some(8), Shape::Tree, true);
    let leaders = [(LONG, auto()), (LONG, fixed), (SHORT, auto())]
        .map(|((context, drafters), own)| reply(&mut later, &drafters, (context, 1), own).1);
    assert_eq!(leaders, [1, 0, 0]);
}
