//! `blockdraft bench`

mod contenders;
mod cost;
mod page;
mod peer;
mod report;
mod scenario;
mod script;
mod table;
mod trials;
pub(super) mod workloads;

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use blockdraft_runtime::{Engine, Reply, Request, Shape};
use blockdraft_text::with_line_feeds;
use clap::builder::PossibleValuesParser;
use indicatif::{ProgressBar, ProgressStyle};

use self::contenders::Way;
use self::peer::Peer;
use self::report::{Advice, Figures, Overall, Report};
use self::scenario::{Preparer, Scenario};
use self::trials::Runner;
use self::workloads::{AGENT, Workload};
use crate::capacity_args::CapacityArgs;
use crate::input::{read_text, tokens};
use crate::model_args::{ModelArgs, within};
use crate::output::{note, print};
use crate::request_args::{ReplyArgs, Width, shapes, width};

const MAX_TOKENS: usize = 128;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Option<Command>,
    /// A workload: JSON Lines, CSV with a header, or text with a prompt on each line or between lines
    /// of ---. A folder gives one for each such file. Repeatable.
    #[arg(long, value_name = "PATH", alias = "prompt-file", num_args = 1..)]
    prompts: Vec<PathBuf>,
    /// Built-in workloads to run [default: all, unless there are --prompts]
    #[arg(long, value_name = "NAME,..", value_delimiter = ',', value_parser = PossibleValuesParser::new(workloads::built_in_names()))]
    workload: Vec<String>,
    /// Use every Nth prompt.
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = within(1, u32::MAX.into()))]
    every: usize,
    /// Run each prompt this many times.
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = within(1, 1 << 20))]
    repeats: usize,
    /// Continue the prompts as they are, without the chat template.
    #[arg(long)]
    raw: bool,
    /// The widths to try with each drafter: auto or numbers.
    #[arg(long, value_name = "N,..", alias = "widths", value_delimiter = ',', default_value = "auto", value_parser = width)]
    width: Vec<Width>,
    /// The shapes to try with each drafter.
    #[arg(long, value_name = "S,..", value_delimiter = ',', default_value = "tree", value_parser = shapes())]
    shape: Vec<Shape>,
    /// Tokens of other text to put before each prompt.
    #[arg(long, value_name = "N,..", alias = "depths", value_delimiter = ',', default_value = "0", value_parser = tokens::<0>)]
    depth: Vec<usize>,
    /// That text, repeated as needed [default: built-in prompts]
    #[arg(long, value_name = "FILE")]
    filler: Option<PathBuf>,
    /// Requests to run at once.
    #[arg(long, value_name = "N,..", value_delimiter = ',', default_value = "1", value_parser = within(1, 256))]
    concurrency: Vec<usize>,
    /// An OpenAI-style server to run the same prompts on. Repeatable.
    #[arg(long, value_name = "URL", value_parser = peer::url)]
    peer: Vec<reqwest::Url>,
    /// The model to ask peers for [default: the first that each lists]
    #[arg(long, value_name = "NAME")]
    peer_model: Option<String>,
    /// The API key to send to peers.
    #[arg(long, value_name = "KEY", env = "BLOCKDRAFT_PEER_KEY", hide_env_values = true)]
    peer_key: Option<String>,
    /// Print one JSON object in place of the tables.
    #[arg(long)]
    json: bool,
    /// Also write one self-contained page, with plots.
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    reply: ReplyArgs,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Time a target pass, with logits for every row, at several widths.
    Cost(cost::Args),
}

pub(crate) fn run(mut args: Args) -> Result<()> {
    if let Some(Command::Cost(args)) = args.command.take() {
        return cost::run(args);
    }
    let cannot_write = |path: &PathBuf| format!("cannot write {}", path.display());
    if let Some(path) = args.html.as_ref() {
        // Before the long part, and without losing a page that is there.
        let is_new = !path.exists();
        File::options().create(true).append(true).open(path).with_context(|| cannot_write(path))?;
        if is_new {
            std::fs::remove_file(path)?;
        }
    }
    let report = compare(&args)?;
    let printed =
        if args.json { print(serde_json::to_string(&report)?) } else { print(report.text()) };
    if let Some(path) = &args.html {
        std::fs::write(path, page::render(&report)?).with_context(|| cannot_write(path))?;
    }
    ensure!(
        report.same_tokens,
        "some replies differ from plain decoding's, which is a bug in blockdraft"
    );
    printed
}

impl Args {
    fn runs(&self, built_in: &str) -> bool {
        self.names(built_in) || self.workload.is_empty() && self.prompts.is_empty()
    }

    fn names(&self, built_in: &str) -> bool {
        self.workload.iter().any(|name| name == built_in)
    }
}

fn compare(args: &Args) -> Result<Report> {
    args.reply.validate()?;
    ensure!(
        !(args.raw && args.names(AGENT)),
        "the agent workload needs the chat template, so not --raw"
    );
    let mut workloads = workloads::built_in()?;
    workloads.retain(|workload| args.runs(&workload.name));
    workloads.extend(workloads::read(&args.prompts)?);
    for workload in &mut workloads {
        workload.prompts = workload.prompts.drain(..).step_by(args.every).collect();
    }
    let filler = args.filler.as_ref().map(|path| {
        let text = read_text(path)
            .map(|text| with_line_feeds(&text))
            .and_then(|text| (!text.trim().is_empty()).then_some(text).context("it is empty"));
        text.with_context(|| format!("cannot read {}", path.display()))
    });
    let filler = filler.transpose()?;
    let connect = |url| Peer::connect(url, args.peer_key.clone(), args.peer_model.clone());
    let peers = args.peer.iter().map(connect).collect::<Result<Vec<_>>>()?;

    let capacity = if args.runs(AGENT) { CapacityArgs::ONE_SESSION } else { Default::default() };
    let plain = args.model.without_drafters().with_capacity(capacity);
    let files = plain.open()?;
    let mut engine = plain.load_files(&files)?.engine;
    engine.on_prefill(|_, _| ());
    let contenders = contenders::load(args, &files, &mut engine, peers)?;
    let mut template: Request = args.reply.request(engine.recommended_sampling());
    let max_tokens = *template.max_tokens.get_or_insert(MAX_TOKENS);
    let device = format!("{} ({})", engine.device(), engine.device_description());
    let scenarios = scenarios(args, &engine, &template, &workloads, filler.as_deref())?;
    let mut runner = Runner { engine: &mut engine, contenders: &contenders };

    let rounds: usize =
        scenarios.iter().map(|scenario| args.repeats * scenario.batches.len()).sum();
    let style = ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len} rounds, {eta} left")?;
    let bar = ProgressBar::new(rounds as u64).with_style(style);
    runner.warm_up(&scenarios[0].prompts[0])?;
    let mut results = Vec::new();
    for scenario in &scenarios {
        bar.set_message(scenario.workload.clone());
        results.extend(measure(&mut runner, scenario, args.repeats, &bar)?);
    }
    bar.finish_and_clear();

    let mut with_ways = results.iter().zip(contenders.iter().cycle());
    let overall = Vec::from_iter(contenders.iter().map(|own| Overall::of(own, &results)));
    Ok(Report {
        version: report::VERSION,
        advice: Advice::of(&overall, &args.model),
        model: args.model.name().to_owned(),
        device,
        temperature: template.sampling.temperature,
        seed: template.sampling.seed,
        max_tokens,
        same_tokens: with_ways
            .all(|(f, own)| f.differing_replies == 0 || matches!(own.way, Way::Peer(_))),
        contenders: overall,
        results,
    })
}

fn scenarios(
    args: &Args,
    engine: &Engine,
    template: &Request,
    workloads: &[Workload],
    filler: Option<&str>,
) -> Result<Vec<Scenario>> {
    let scripts = Vec::from_iter(script::built_in().into_iter().step_by(args.every));
    let mut scenarios = Vec::new();
    for &depth in &args.depth {
        let preparer = |workload| match filler {
            Some(filler) => Preparer::new(engine, template, filler, depth),
            None => Preparer::new(engine, template, &workloads::filler_for(workload)?, depth),
        };
        for workload in workloads {
            let preparer = preparer(&workload.name)?;
            scenarios.extend(preparer.of_prompts(workload, args.raw, &args.concurrency)?);
        }
        if args.runs(AGENT) && !args.raw {
            match preparer(AGENT)?.of_sessions(&scripts) {
                Err(error) if !args.names(AGENT) => {
                    note(format_args!("skipping the agent workload: {error}"));
                }
                scenario => scenarios.push(scenario?),
            }
        }
    }
    Ok(scenarios)
}

/// Each contender's figures in one scenario.
fn measure(
    runner: &mut Runner<'_>,
    scenario: &Scenario,
    repeats: usize,
    bar: &ProgressBar,
) -> Result<Vec<Figures>> {
    // A batch must give what each request gives alone.
    let alone: Vec<Reply> = match scenario.concurrency {
        1 => Vec::new(),
        _ => {
            runner.engine.use_drafters(None, false);
            let replies = scenario.prompts.iter().map(|own| runner.engine.generate(&own.request));
            replies.collect::<Result<_, _>>()?
        }
    };
    let (mut rounds, mut differing) = (Vec::new(), vec![0; runner.contenders.len()]);
    for batch in (0..repeats).flat_map(|_| &scenario.batches) {
        let trials = runner.round(scenario, batch, bar.position() as usize)?;
        let plain = batch.iter().zip(trials[0].replies());
        let plain = plain.map(|(&index, reply)| alone.get(index).unwrap_or(reply));
        let plain = Vec::from_iter(plain);
        differing
            .iter_mut()
            .zip(&trials)
            .for_each(|(count, trial)| *count += trial.differing(&plain));
        rounds.push(trials);
        bar.inc(1);
    }
    let figures = |(index, differing)| {
        Figures::of(
            scenario,
            (runner.contenders, index),
            &rounds,
            differing,
            runner.engine.tokenizer(),
        )
    };
    differing.into_iter().enumerate().map(figures).collect()
}
