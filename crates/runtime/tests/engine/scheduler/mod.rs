//! Many requests on one engine: batching, the prefix cache, preemption and grammars.

mod disk;
mod grids;
mod rivals;

use std::cell::RefCell;
use std::rc::Rc;

use blockdraft_runtime::{
    Checkpoint, Decoder, Device, Engine, EngineBuilder, Error, Finish, Image, Intake, Listener,
    Load, Reply, Request, Scheduler, Source, Tree,
};
use blockdraft_testkit::{DRAFTERS, fixture};
use blockdraft_text::GrammarCompiler;

/// One pair for each kind of state: paged, windowed in the drafter alone, recurrent, and windowed. The
/// last two have experts, and the very last an index and n-grams too.
const PAIRS: [(&str, &str); 8] = [
    ("drafters/dflash2-speculators", "llama"),
    ("drafters/dflash1-swa", "qwen3"),
    ("drafters/dflash2", "qwen35"),
    ("drafters/mtp", "qwen35"),
    ("qwen35", "qwen35"),
    ("drafters/dflash2-glimmer", "glimmer"),
    ("drafters/mtp", "qwen35moe"),
    ("qwen4moe/mtp.gguf", "qwen4moe"),
];

fn engine(
    (drafter, model): (&str, &str),
    set: impl FnOnce(EngineBuilder<'_>) -> EngineBuilder<'_>,
) -> Engine {
    let [target, drafter] = [model, drafter].map(|name| Checkpoint::open(fixture(name)).unwrap());
    let builder = Engine::builder(&target).device(Device::Cpu).threads(1).context(600);
    let builder = if model == "glimmer" { builder.vision(&target) } else { builder };
    set(builder.drafter(&drafter)).build().unwrap()
}

/// The reply of an engine that has run nothing, and has no drafter.
fn plain(pair: (&str, &str), request: &Request) -> Reply {
    let mut request = request.clone();
    request.width = None;
    engine(pair, |builder| builder.without_drafter()).generate(&request).unwrap()
}

fn text(seed: u64, len: usize) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| rng.u32(..500)).collect()
}

fn request(parts: &[&[u32]], max_tokens: usize) -> Request {
    let mut request = Request::new(parts.concat());
    (request.max_tokens, request.ignore_eos, request.trace) = (Some(max_tokens), true, true);
    request
}

fn trees(reply: &Reply) -> Vec<&Tree> {
    reply.trace.iter().map(|step| &step.tree).collect()
}

/// A client, whose clones share its state.
#[derive(Clone, Default)]
struct Client {
    reply: Rc<RefCell<Option<Reply>>>,
    has_left: Rc<RefCell<bool>>,
}

impl Listener for Client {
    fn is_gone(&self) -> bool {
        *self.has_left.borrow()
    }

    fn on_end(&mut self, reply: Result<Reply, Error>) {
        assert!(self.reply.replace(Some(reply.unwrap())).is_none());
    }
}

pub(crate) struct Desk<'a> {
    intake: Intake,
    scheduler: Scheduler<'a>,
}

impl<'a> Desk<'a> {
    pub(crate) fn new(decoder: &'a mut Decoder) -> Self {
        Desk { intake: decoder.intake().clone(), scheduler: Scheduler::new(decoder) }
    }

    fn submit(&mut self, request: &Request) -> Client {
        let (prepared, client) = (self.intake.prepare(request.clone()).unwrap(), Client::default());
        self.scheduler.submit(prepared, client.clone()).unwrap();
        client
    }

    /// Returns the requests in the step. No page may ever be lost, or taken beyond the limit.
    fn turn(&mut self) -> usize {
        let (steps, load) = (self.scheduler.turn().unwrap(), self.scheduler.load());
        assert_eq!(load.pages_in_use, load.pages_running + load.pages_cached, "{load:?}");
        assert!(load.pages_in_use <= load.pages, "{load:?}");
        steps.len()
    }

    fn run_out(&mut self) -> Load {
        while !self.scheduler.is_idle() {
            self.turn();
        }
        self.scheduler.load()
    }

    pub(crate) fn ask(&mut self, request: &Request) -> Reply {
        let client = self.submit(request);
        self.run_out();
        client.reply.take().unwrap()
    }
}

/// Of all lengths and seeds, and many with a start in common.
fn mixed_requests(seed: u64, count: u64) -> Vec<Request> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let one = |index| {
        let (shared, own) = (text(index % 3, rng.usize(..160)), text(9 + index, rng.usize(1..60)));
        let mut request = request(&[&shared, &own], rng.usize(1..50));
        (request.sampling.temperature, request.sampling.seed) = ((index % 2) as f32, index);
        request.sampling.frequency_penalty = if index % 5 == 0 { 0.5 } else { 0.0 };
        request.width = (index % 4 == 0).then(|| rng.usize(1..20));
        request
    };
    (0..count).map(one).collect()
}

#[test]
fn thirty_two_requests_give_what_they_give_alone_from_a_cold_or_a_warm_cache() {
    for (seed, &pair) in (0..).zip(DRAFTERS.iter().filter(|pair| !pair.0.ends_with("gguf"))) {
        let (requests, mut alone) =
            (mixed_requests(seed, 32), engine(pair, |builder| builder.without_drafter()));
        let expected = Vec::from_iter(requests.iter().cloned().map(|mut request| {
            request.width = None;
            alone.use_drafters(None, false);
            alone.generate(&request).unwrap().tokens
        }));
        let mut engine = engine(pair, |builder| {
            builder.lookup().parallel(32).checkpoints(64).cache_tokens(16_000)
        });
        let mut desk = Desk::new(&mut engine);
        for is_warm in [false, true] {
            let clients = Vec::from_iter(requests.iter().map(|request| desk.submit(request)));
            let mut most = 0;
            while !desk.scheduler.is_idle() {
                most = most.max(desk.turn());
            }
            let replies = Vec::from_iter(clients.iter().map(|client| client.reply.take().unwrap()));
            let found = Vec::from_iter(replies.iter().map(|reply| reply.tokens.clone()));
            assert_eq!(found, expected, "{pair:?}, warm: {is_warm}");
            assert!(most >= 8, "{pair:?} ran {most} in a step");
            let read: usize = replies.iter().map(|reply| reply.prefilled).sum();
            assert!(!is_warm || read < 32 * 20, "{pair:?} read {read} tokens again");
        }
    }
}

#[test]
fn requests_that_come_and_go_in_a_tight_cache_keep_their_tokens() {
    for (seed, pair) in (0..).zip(PAIRS) {
        let mut requests = mixed_requests(seed, 24);
        requests.iter_mut().step_by(2).for_each(|request| request.max_tokens = Some(250));
        let mut engine = engine(pair, |builder| {
            builder.lookup().parallel(5).checkpoints(seed as usize % 3 * 2).cache_tokens(700)
        });
        let (mut desk, mut rng) = (Desk::new(&mut engine), fastrand::Rng::with_seed(seed));
        let mut clients = Vec::new();
        for request in &requests {
            clients.push(desk.submit(request));
            for _ in 0..rng.usize(..6) {
                desk.turn();
            }
            if rng.usize(..5) == 0 {
                clients[rng.usize(..clients.len())].has_left.replace(true);
            }
        }
        let load = desk.run_out();
        assert!(load.preemptions > 0 && load.pages_running == 0, "{pair:?}: {load:?}");
        for (request, client) in requests.iter().zip(clients) {
            let (reply, expected) = (client.reply.take().unwrap(), plain(pair, request).tokens);
            assert!(expected.starts_with(&reply.tokens), "{pair:?}");
            assert!(reply.finish == Finish::Cancelled || reply.tokens == expected, "{pair:?}");
        }
    }
}

#[test]
fn a_hit_keeps_the_tokens_and_the_drafts_on_every_kind_of_state() {
    let (history, opening, question) = (text(1, 300), [7, 8, 9], text(2, 20));
    for pair in PAIRS {
        let mut warm = engine(pair, |builder| builder.parallel(2).checkpoints(6));
        let mut desk = Desk::new(&mut warm);
        let mut ask = |parts: &[&[u32]], cached: usize, case: &str| {
            let mut request = request(&[&parts.concat(), &opening], 60);
            (request.generation_prompt, request.width) = (opening.len(), Some(6));
            let cold = engine(pair, |builder| builder).generate(&request).unwrap();
            let hit = desk.ask(&request);
            assert_eq!(
                (&hit.tokens, trees(&hit)),
                (&cold.tokens, trees(&cold)),
                "{pair:?}, {case}"
            );
            assert!(hit.cached >= cached, "{pair:?}, {case}: only {} were cached", hit.cached);
            hit.tokens
        };
        let reply = ask(&[&history], 0, "the first turn");
        ask(&[&text(3, 100)], 0, "another conversation");
        ask(&[&history, &opening, &reply, &question], 362, "the reply sent back whole");
        ask(&[&history, &reply[30..], &question], 300, "the reply without its reasoning");
        ask(&[&history], 300, "a retry");
        ask(&[&history[..200], &text(4, 80)], 0, "a first branch");
        ask(&[&history[..200], &text(5, 80)], 200, "a second branch");
    }
}

/// An agent's turns, with a mark after the system prompt and one that moves on. Returns the first reply.
fn session(desk: &mut Desk<'_>, system: &[u32], seed: u64, turns: u64) -> (Request, Reply) {
    let (mut history, mut first) = (system.to_vec(), None);
    for turn in 0..turns {
        history.extend(text(100 * seed + turn, 9));
        let mut request = request(&[&history, &[7, 8, 9]], 4);
        (request.marks, request.generation_prompt) = (vec![system.len(), history.len() - 2], 3);
        let reply = desk.ask(&request);
        assert!(turn == 0 || reply.prefilled < 20, "turn {turn} read {}", reply.prefilled);
        history = [&request.prompt[..], &reply.tokens].concat();
        first.get_or_insert((request, reply));
    }
    first.unwrap()
}

#[test]
fn a_marked_system_prompt_outlasts_the_turns_of_its_own_and_of_other_sessions() {
    for (pair, parallel) in [(PAIRS[2], 1), (PAIRS[3], 4), (PAIRS[5], 1), (PAIRS[5], 4)] {
        let mut engine = engine(pair, |builder| builder.parallel(parallel).checkpoints(8));
        let (mut desk, systems) = (Desk::new(&mut engine), [text(1, 200), text(2, 150)]);
        session(&mut desk, &systems[0], 1, 20);
        session(&mut desk, &systems[1], 2, 20);
        for (seed, system) in (3..).zip(&systems) {
            let (request, reply) = session(&mut desk, system, seed, 1);
            assert_eq!(reply.cached, system.len(), "{pair:?}, {parallel} at once");
            assert_eq!(reply.tokens, plain(pair, &request).tokens, "{pair:?}");
        }
    }
}

#[test]
fn a_mark_after_an_image_counts_the_prompt_as_it_was_given() {
    let mut engine = engine(PAIRS[5], |builder| builder.checkpoints(4));
    let (mut desk, start) = (Desk::new(&mut engine), [&[1, 510][..], &text(1, 90)].concat());
    let replies = [2, 3].map(|seed| {
        let mut request = request(&[&start, &text(seed, 120)], 4);
        request.images = vec![Image::open(fixture("glimmer/image.png")).unwrap()];
        request.marks = vec![0, start.len(), usize::MAX];
        desk.ask(&request)
    });
    assert_eq!((replies[0].cached, replies[1].prefilled), (0, 120));
}

#[test]
fn a_dropped_prefill_stops_at_once_and_its_retry_goes_on_from_there() {
    let request = request(&[&text(1, 500)], 10);
    for pair in PAIRS {
        let mut engine = engine(pair, |builder| builder.checkpoints(2));
        let mut desk = Desk::new(&mut engine);
        let client = desk.submit(&request);
        desk.turn();
        client.has_left.replace(true);
        desk.turn();
        let dropped = client.reply.take().unwrap();
        assert!(dropped.finish == Finish::Cancelled && (1..500).contains(&dropped.prefilled));
        desk.ask(&self::request(&[&text(2, 40)], 5));
        let retry = desk.ask(&request);
        assert_eq!(retry.cached, dropped.prefilled, "{pair:?}");
        assert_eq!(retry.tokens, plain(pair, &request).tokens, "{pair:?}");
    }
}

#[test]
fn a_long_prompt_is_read_between_the_steps_of_others() {
    let mut engine = engine(PAIRS[0], |builder| builder.parallel(2));
    let mut desk = Desk::new(&mut engine);
    desk.submit(&request(&[&[1, 2]], 500));
    desk.turn();
    let (long, mut turns) = (desk.submit(&request(&[&text(1, 590)], 1)), 0);
    while long.reply.borrow().is_none() {
        assert_eq!(desk.turn(), 1);
        turns += 1;
    }
    assert!(turns > 2, "it was read in {turns} passes");
}

#[test]
fn choices_of_one_prompt_read_it_once() {
    for pair in PAIRS {
        let mut engine = engine(pair, |builder| builder.parallel(4).checkpoints(2));
        let (mut desk, mut request) = (Desk::new(&mut engine), request(&[&text(1, 300)], 20));
        request.sampling.temperature = 1.0;
        let clients = [0, 1, 2, 3].map(|choice| {
            request.sampling.choice = choice;
            desk.submit(&request)
        });
        desk.run_out();
        let replies = clients.map(|client| client.reply.take().unwrap());
        assert_eq!(replies.each_ref().map(|reply| reply.prefilled), [300, 1, 1, 1], "{pair:?}");
        assert_eq!(replies[3].tokens, plain(pair, &request).tokens, "{pair:?}");
        assert_ne!(replies[3].tokens, replies[0].tokens);
    }
}

#[test]
fn requests_that_arrive_together_read_their_common_start_once() {
    for pair in PAIRS {
        let mut engine = engine(pair, |builder| builder.parallel(3).checkpoints(3));
        let mut desk = Desk::new(&mut engine);
        let requests = [2, 3, 4].map(|own| request(&[&text(1, 200), &text(own, 90)], 5));
        let clients = requests.each_ref().map(|request| desk.submit(request));
        desk.run_out();
        let replies = clients.map(|client| client.reply.take().unwrap());
        assert_eq!(replies.each_ref().map(|reply| reply.prefilled), [290, 90, 90], "{pair:?}");
        assert_eq!(replies[2].tokens, plain(pair, &requests[2]).tokens, "{pair:?}");
    }
}

#[test]
fn turns_after_an_image_hit_the_cache_and_draft_as_a_cold_run_does() {
    let (pair, patch) = (PAIRS[5], [510]);
    let mut warm = engine(pair, |builder| builder.parallel(2).checkpoints(4));
    let (mut desk, mut first) = (Desk::new(&mut warm), request(&[&[1], &patch, &text(1, 90)], 40));
    (first.images, first.width) =
        (vec![Image::open(fixture("glimmer/image.png")).unwrap()], Some(6));
    let (reply, mut second) = (desk.ask(&first), first.clone());
    second.prompt.extend(reply.tokens.iter().filter(|&&token| token < 500).chain(&[3, 4]));
    let (hit, cold) =
        (desk.ask(&second), engine(pair, |builder| builder).generate(&second).unwrap());
    assert!(hit.cached + 1 >= reply.prefilled, "{} of {}", hit.cached, reply.prefilled);
    assert_eq!((&hit.tokens, trees(&hit)), (&cold.tokens, trees(&cold)));

    second.prompt = desk.intake.expand_images(&second).unwrap();
    second.images.clear();
    assert!(desk.ask(&second).cached <= 2, "the same tokens without the image are another text");
}

/// The model drafts for itself, so most drafts are right.
#[test]
fn logprobs_are_plain_decodings_and_change_no_token() {
    let (pair, mut request) = (("qwen35", "qwen35"), request(&[&text(1, 9)], 60));
    (request.width, request.sampling.temperature) = (Some(8), 0.7);
    let mut engine = engine(pair, |builder| builder);
    let unobserved = engine.generate(&request).unwrap();
    request.logprobs = Some(512);
    let observed = engine.generate(&request).unwrap();
    assert!(observed.tau() > 2.0 && observed.tokens == unobserved.tokens, "τ {}", observed.tau());
    assert_eq!(observed.logprobs, plain(pair, &request).logprobs);
    for (&token, logprobs) in observed.tokens.iter().zip(&observed.logprobs) {
        let total: f32 = logprobs.top.iter().map(|(_, logprob)| logprob.exp()).sum();
        assert!((total - 1.0).abs() < 1e-4 && logprobs.top.contains(&(token, logprobs.chosen)));
    }
}

#[test]
fn a_grammar_masks_every_row_and_leaves_speculation_on() {
    let pair = ("qwen35", "qwen35");
    let mut engine = engine(pair, |builder| builder.lookup());
    let compiler = GrammarCompiler::new(engine.intake().tokenizer(), 512).unwrap();
    // Free text, which a token ends at any place in a block, and then JSON.
    let lark = r#"start: /(?s:.+)/? <[504]> list
list: %json {"type": "array", "minItems": 6, "maxItems": 6, "items": {"enum": ["left", "right"]}, "x-guidance": {"whitespace_flexible": false}}"#;
    let (mut accepted, mut ends_inside) = (0, 0);
    for seed in 0..24 {
        let mut request = Request::new(text(seed, 5));
        (request.grammar, request.trace) = (Some(compiler.compile(lark).unwrap()), true);
        (request.sampling.temperature, request.sampling.seed) = (1.0, seed);
        (request.sampling.logit_bias, request.width) = (vec![(504, 3.5)], Some(4 + seed as usize));
        let (reply, expected) = (engine.generate(&request).unwrap(), plain(pair, &request));
        assert_eq!((&reply.tokens, reply.finish), (&expected.tokens, Finish::Stop), "seed {seed}");
        let json = reply.text.rsplit_once("</think>").unwrap().1;
        assert_eq!(serde_json::from_str::<Vec<String>>(json).unwrap().len(), 6);
        let (end, mut written) = (reply.tokens.iter().position(|&token| token == 504).unwrap(), 1);
        for step in &reply.trace {
            ends_inside += usize::from((written..written + step.accepted).contains(&end));
            accepted += if written > end { step.accepted } else { 0 };
            written += step.accepted + 1;
        }
    }
    assert!(accepted > 24 && ends_inside > 3, "{accepted} accepted, {ends_inside} ended inside");
}

#[test]
fn guesses_keep_within_a_grammar_and_its_forced_tokens_need_no_drafter() {
    let pair = PAIRS[0];
    let mut engine = engine(pair, |builder| builder.lookup());
    let compiler = GrammarCompiler::new(engine.intake().tokenizer(), 512).unwrap();
    let lark = r#"start: "The answer to that is " /[0-9]{3}/ ", as far as anyone knows.""#;
    let grammar = compiler.compile(lark).unwrap();
    let mut request = Request::new(text(1, 40));
    (request.grammar, request.trace, request.width) = (Some(grammar.clone()), true, Some(24));
    let reply = engine.generate(&request).unwrap();
    assert_eq!(reply.tokens, plain(pair, &request).tokens);
    assert!(reply.tokens.len() > 15 && reply.steps <= 5, "{} steps", reply.steps);
    assert!(reply.trace[0].sources.contains(&Source::Grammar));
    let mut written = 1;
    for step in &reply.trace {
        for node in 1..step.tree.width() {
            let path = std::iter::successors(Some(node), |&node| step.tree.parent(node));
            let path = Vec::from_iter(path.map(|node| step.tree.tokens()[node]));
            let mut grammar = grammar.clone();
            let mut tokens = reply.tokens[..written - 1].iter().chain(path.iter().rev());
            assert!(tokens.all(|&token| grammar.advance(token).is_ok()), "{path:?}");
        }
        written += step.accepted + 1;
    }
}
