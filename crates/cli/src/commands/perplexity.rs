//! `blockdraft perplexity`

use anyhow::Result;
use serde_json::json;

use crate::input::TextArgs;
use crate::model_args::{ModelArgs, within};
use crate::output::print;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    text: TextArgs,
    /// How many tokens at the start of each context-long piece go unscored.
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = within(1, u32::MAX.into()))]
    unscored: usize,
    /// Use only this many tokens from the start of the text.
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArgs,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let text = args.text.read()?;
    let mut engine = args.model.plain_by_default().load()?.engine;
    let mut tokens = engine.tokenizer().encode(&text);
    tokens.truncate(args.max_tokens.unwrap_or(usize::MAX));
    let result = engine.perplexity(&tokens, args.unscored)?;
    if args.json {
        print(json!({ "perplexity": result.value, "tokens": result.tokens }))
    } else {
        print(format_args!("perplexity {:.4} over {} tokens", result.value, result.tokens))
    }
}
