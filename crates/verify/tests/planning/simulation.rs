//! A simulated target, drafter and clock.

use std::time::Duration;

use blockdraft_verify::{
    Draft, Guesser, Lattice, Planner, Sampling, Shape, Speculation, Timing, Tree,
};

pub(crate) const VOCAB: u32 = 30_000;
pub(crate) const DEPTH: usize = 7;
const PROMPT: usize = 200;

/// Costs are in passes of one row.
#[derive(Clone, Copy, Debug)]
pub(crate) struct World {
    pub(crate) row_cost: f32,
    /// What one row's experts cost. More rows touch more of them.
    pub(crate) expert_cost: f32,
    pub(crate) draft_cost: f32,
    /// The true token has rank `r` among the drafter's 16 with a weight of `r` to the power of minus
    /// this. At 0, it is never among them.
    pub(crate) skill: f32,
    /// Whether the reply copies the prompt.
    pub(crate) copies: bool,
    pub(crate) row_step: usize,
    /// So many of the first passes take so many times as long.
    pub(crate) stalls: (usize, f32),
}

pub(crate) const CPU: World = World {
    row_cost: 0.1,
    expert_cost: 0.0,
    draft_cost: 0.2,
    skill: 2.0,
    copies: false,
    row_step: 1,
    stalls: (0, 1.0),
};

pub(crate) struct Outcome {
    /// Against plain decoding of the same sequences together.
    pub(crate) speed: f32,
    /// Each step's depth of drafting, and its drafts.
    pub(crate) steps: Vec<(usize, Vec<Draft>)>,
    pub(crate) planner: Planner,
}

pub(crate) fn speculation(width: Option<usize>, shape: Shape, lookup: bool) -> Speculation {
    let mut speculation = Speculation::default();
    (speculation.width, speculation.shape, speculation.lookup) = (width, shape, lookup);
    speculation
}

pub(crate) fn auto() -> Speculation {
    speculation(None, Shape::Tree, true)
}

/// Its scores are equally sure whatever its skill, so only learning can tell. A token is as hard
/// in every run, so that luck does not favour one setting.
pub(crate) fn lattice(truth: &[u32], skill: f32) -> Lattice {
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

pub(crate) fn accepted(tree: &Tree, truth: &[u32]) -> usize {
    let mut node = 0;
    truth
        .iter()
        .take_while(|&&token| tree.child(node, token).map(|child| node = child).is_some())
        .count()
}

/// Runs a sequence in each world, on the first one's machine, until one has `tokens` more.
pub(crate) fn run(worlds: &[World], speculation: Speculation, tokens: usize) -> Outcome {
    run_from(cold_planner(worlds[0]), worlds, speculation, tokens)
}

pub(crate) fn cold_planner(machine: World) -> Planner {
    Planner::new(VOCAB as usize, machine.row_step).with_drafter(DEPTH, true)
}

pub(crate) fn run_from(
    mut planner: Planner,
    worlds: &[World],
    speculation: Speculation,
    tokens: usize,
) -> Outcome {
    let (machine, mut rng) = (worlds[0], fastrand::Rng::with_seed(1));
    let pass = |rows: usize| {
        let experts = (rows as f32).powf(0.7) - 1.0;
        1.0 + machine.row_cost * (rows - 1) as f32 + machine.expert_cost * experts
    };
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
    guessers.into_iter().for_each(|guesser| planner.retire(guesser));
    let made = done.iter().map(|done| done - PROMPT).sum::<usize>() as f32;
    Outcome { speed: made / time / (worlds.len() as f32 / pass(worlds.len())), steps, planner }
}

impl Outcome {
    /// The mean over the second half of the steps.
    pub(crate) fn lately(&self, of: impl Fn(usize, &[Draft]) -> f32) -> f32 {
        let late = &self.steps[self.steps.len() / 2..];
        late.iter().map(|(depth, drafts)| of(*depth, drafts)).sum::<f32>() / late.len() as f32
    }

    pub(crate) fn width(&self, sequence: usize) -> f32 {
        self.lately(|_, drafts| drafts[sequence].tree.width() as f32)
    }

    pub(crate) fn drafting(&self) -> f32 {
        self.lately(|depth, _| f32::from(depth > 0))
    }
}
