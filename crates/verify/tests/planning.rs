//! The guesser and the planner, against a simulated target, drafter and clock.

use std::time::Duration;

use blockdraft_verify::{
    Draft, Guesser, Lattice, Planner, Sampling, Shape, Source, Speculation, Timing, Tree,
};

const VOCAB: u32 = 30_000;
const DEPTH: usize = 7;
const PROMPT: usize = 200;

/// Costs are in passes of one row.
#[derive(Clone, Copy, Debug)]
struct World {
    row_cost: f32,
    draft_cost: f32,
    /// The true token has rank `r` among the drafter's 16 with a weight of `r` to the power of minus
    /// this. At 0, it is never among them.
    skill: f32,
    /// Whether the reply copies the prompt.
    copies: bool,
    row_step: usize,
    /// So many of the first passes take so many times as long.
    stalls: (usize, f32),
}

const CPU: World = World {
    row_cost: 0.1,
    draft_cost: 0.2,
    skill: 2.0,
    copies: false,
    row_step: 1,
    stalls: (0, 1.0),
};

struct Outcome {
    /// Against plain decoding of the same sequences together.
    speed: f32,
    /// Each step's depth of drafting, and its drafts.
    steps: Vec<(usize, Vec<Draft>)>,
}

fn speculation(width: Option<usize>, shape: Shape, lookup: bool) -> Speculation {
    let mut speculation = Speculation::default();
    (speculation.width, speculation.shape, speculation.lookup) = (width, shape, lookup);
    speculation
}

fn auto() -> Speculation {
    speculation(None, Shape::Tree, true)
}

/// Its scores are equally sure whatever its skill, so only learning can tell. A token is as hard
/// in every run, so that luck does not favour one setting.
fn lattice(truth: &[u32], skill: f32) -> Lattice {
    let mut lattice = Lattice::new();
    for (position, &token) in truth.iter().enumerate() {
        let mut rng = fastrand::Rng::with_seed(token.into());
        let mut candidates = Vec::from_iter((0..16).map(|_| rng.u32(..VOCAB)));
        let weights = (1..=16).map(|rank| (rank as f32).powf(-skill));
        let mut left = rng.f32() * weights.clone().sum::<f32>();
        let rank = weights
            .take_while(|weight| {
                left -= weight;
                left > 0.0
            })
            .count();
        if skill > 0.0 {
            candidates[rank.min(15)] = token;
        }
        let scores = Vec::from_iter((1..=16).map(|rank| -2.0 * (rank as f32).ln()));
        lattice.push(candidates, scores.repeat(if position == 0 { 1 } else { 16 }));
    }
    lattice
}

fn accepted(tree: &Tree, truth: &[u32]) -> usize {
    let mut node = 0;
    truth
        .iter()
        .take_while(|&&token| tree.child(node, token).map(|child| node = child).is_some())
        .count()
}

/// Runs a sequence in each world, on the first one's machine, until one has `tokens` more.
fn run(worlds: &[World], speculation: Speculation, tokens: usize) -> Outcome {
    let (machine, mut rng) = (worlds[0], fastrand::Rng::with_seed(1));
    let pass = |rows: usize| 1.0 + machine.row_cost * (rows - 1) as f32;
    let mut planner = Planner::new(VOCAB as usize, machine.row_step).with_drafter(DEPTH, true);
    let texts = Vec::from_iter(worlds.iter().map(|world| {
        let fresh = if world.copies { PROMPT } else { usize::MAX };
        let words = Vec::from_iter((0..fresh.min(PROMPT + tokens + 99)).map(|_| rng.u32(..VOCAB)));
        Vec::from_iter(words.into_iter().cycle().take(PROMPT + tokens + 99))
    }));
    let start =
        |text: &Vec<u32>| planner.guesser(&text[..PROMPT], &Sampling::default(), speculation);
    let mut guessers: Vec<Guesser> = texts.iter().map(start).collect();
    let (mut done, mut time, mut steps) = (vec![PROMPT; worlds.len()], 0.0, Vec::new());
    while done.iter().all(|&done| done < PROMPT + tokens) {
        let depth = planner.draft_depth(&Vec::from_iter(&guessers));
        for (i, guesser) in guessers.iter_mut().enumerate().filter(|_| depth > 0) {
            guesser.offer(lattice(&texts[i][done[i]..][..depth], worlds[i].skill));
        }
        let drafts = planner.plan(&Vec::from_iter(&guessers));
        for (i, draft) in drafts.iter().enumerate() {
            let truth = &texts[i][done[i]..];
            let count = 1 + accepted(&draft.tree, truth);
            guessers[i].advance(&truth[..count]);
            done[i] += count;
        }
        let rows = drafts.iter().map(|draft| draft.tree.width()).sum();
        let costs = [if depth > 0 { machine.draft_cost } else { 0.0 }, pass(rows)];
        time += costs[0] + costs[1];
        let mut timing = Timing::default();
        let unit = 0.01 * if steps.len() < machine.stalls.0 { machine.stalls.1 } else { 1.0 };
        [timing.draft, timing.verify] =
            costs.map(|cost| Duration::from_secs_f32(unit * cost * (0.9 + 0.2 * rng.f32())));
        planner.record(timing);
        steps.push((depth, drafts));
    }
    let made = done.iter().map(|done| done - PROMPT).sum::<usize>() as f32;
    Outcome { speed: made / time / (worlds.len() as f32 / pass(worlds.len())), steps }
}

impl Outcome {
    /// The mean over the second half of the steps.
    fn lately(&self, of: impl Fn(usize, &[Draft]) -> f32) -> f32 {
        let late = &self.steps[self.steps.len() / 2..];
        late.iter().map(|(depth, drafts)| of(*depth, drafts)).sum::<f32>() / late.len() as f32
    }

    fn width(&self, sequence: usize) -> f32 {
        self.lately(|_, drafts| drafts[sequence].tree.width() as f32)
    }

    fn drafting(&self) -> f32 {
        self.lately(|depth, _| f32::from(depth > 0))
    }
}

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
