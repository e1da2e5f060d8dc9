//! The flags that shape a reply.

use anyhow::{Result, bail};
use blockdraft_runtime::{Request, Sampling, Shape};
use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::Usage;
use crate::input::tokens;
use crate::model_args::Loaded;
use crate::output::note;

#[derive(clap::Args)]
#[command(next_help_heading = "Reply")]
pub(crate) struct ReplyArgs {
    /// The most tokens to generate [default: until the context is full]
    #[arg(long, value_name = "N", value_parser = tokens::<0>)]
    max_tokens: Option<usize>,
    /// End the reply just before this text. Repeatable.
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    stop: Vec<String>,
    /// Carry on past an end token.
    #[arg(long)]
    ignore_eos: bool,
    /// 0 is greedy. This and the next four default to the model's own settings, if it has any.
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// Sample from the K likeliest tokens; 0 is off.
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Sample from the likeliest tokens that total P; 1 is off.
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    top_p: Option<f32>,
    /// Sample from tokens at least P times as likely as the likeliest; 0 is off.
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    min_p: Option<f32>,
    /// Weaken the logits of tokens in the prompt or reply by this factor; 1 is off.
    #[arg(long, value_name = "X", allow_negative_numbers = true, alias = "repeat-penalty")]
    repetition_penalty: Option<f32>,
    /// Subtract this from the logits of tokens in the reply.
    #[arg(long, value_name = "X", allow_negative_numbers = true, default_value_t = 0.0)]
    presence_penalty: f32,
    /// Subtract this for each time that a token occurs in the reply.
    #[arg(long, value_name = "X", allow_negative_numbers = true, default_value_t = 0.0)]
    frequency_penalty: f32,
    /// Fixes a sampled reply [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Reply")]
pub(crate) struct RequestArgs {
    #[command(flatten)]
    reply: ReplyArgs,
    /// Rows per verify pass, the anchor included: a number, or auto to plan each step for speed.
    #[arg(long, value_name = "N", default_value = "auto", value_parser = width)]
    width: Width,
    /// The shape of a draft.
    #[arg(long, default_value = "tree", value_parser = shapes())]
    shape: Shape,
    /// Report each step's draft, and how much of it was accepted.
    #[arg(long)]
    trace: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Width(pub(crate) Option<usize>);

pub(crate) fn shapes() -> impl TypedValueParser<Value = Shape> {
    PossibleValuesParser::new(["tree", "chain"])
        .map(|name| if name == "tree" { Shape::Tree } else { Shape::Chain })
}

pub(crate) fn width(text: &str) -> Result<Width> {
    match text.parse() {
        Ok(width @ 1..=Request::MAX_WIDTH) => Ok(Width(Some(width))),
        _ if text == "auto" => Ok(Width(None)),
        _ => bail!("it must be auto, or from 1 to {}", Request::MAX_WIDTH),
    }
}

impl RequestArgs {
    /// A flag that was given, and means nothing to a server.
    pub(crate) fn only_for_one_reply(&self) -> Option<&'static str> {
        self.reply.seed.map(|_| "--seed").or(self.trace.then_some("--trace"))
    }

    /// Loads the model, says how it will speculate, and returns a request that lacks only its prompt.
    pub(crate) fn prepare(
        self,
        load: impl FnOnce() -> Result<Loaded>,
    ) -> Result<(Loaded, Request)> {
        self.reply.validate()?;
        let loaded = load()?;
        let mut request = self.reply.request(loaded.engine.recommended_sampling());
        request.width = self.width.0.filter(|_| !loaded.drafters.is_empty());
        (request.shape, request.trace) = (Some(self.shape), self.trace);

        let shape = if self.shape == Shape::Tree { "tree" } else { "chain" };
        note(match (loaded.drafters.join(" and "), loaded.engine.speculation(&request)?.width) {
            (names, _) if names.is_empty() => "speculation: off".to_owned(),
            (names, Some(width)) => format!("speculation: {names}, {shape} of width {width}"),
            (names, None) => format!("speculation: {names}, {shape} of planned width"),
        });
        Ok((loaded, request))
    }
}

impl ReplyArgs {
    pub(crate) fn validate(&self) -> Result<(), Usage> {
        self.over(&Sampling::default()).validate().map_err(|error| Usage(error.to_string()))
    }

    /// A request with no prompt.
    pub(crate) fn request(&self, defaults: &Sampling) -> Request {
        let mut request = Request::new(Vec::new());
        (request.sampling, request.max_tokens) = (self.over(defaults), self.max_tokens);
        (request.stops, request.ignore_eos) = (self.stop.clone(), self.ignore_eos);
        request
    }

    fn over(&self, defaults: &Sampling) -> Sampling {
        let mut sampling = defaults.clone();
        sampling.temperature = self.temperature.unwrap_or(defaults.temperature);
        sampling.top_k = self.top_k.unwrap_or(defaults.top_k);
        sampling.top_p = self.top_p.unwrap_or(defaults.top_p);
        sampling.min_p = self.min_p.unwrap_or(defaults.min_p);
        sampling.repetition_penalty =
            self.repetition_penalty.unwrap_or(defaults.repetition_penalty);
        (sampling.presence_penalty, sampling.frequency_penalty) =
            (self.presence_penalty, self.frequency_penalty);
        // 32 bits, which every JSON reader keeps exactly.
        let random = || if sampling.temperature > 0.0 { fastrand::u32(..).into() } else { 0 };
        sampling.seed = self.seed.unwrap_or_else(random);
        sampling
    }
}
