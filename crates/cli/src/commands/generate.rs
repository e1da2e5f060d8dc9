//! `blockdraft generate`

use std::path::PathBuf;

use anyhow::{Context, Result};
use blockdraft_runtime::{Image, Message};
use blockdraft_text::chat::Transcript;

use crate::answer::{Showing, answer};
use crate::input::{TextArgs, chat_of, chat_prompt};
use crate::model_args::ModelArgs;
use crate::request_args::RequestArgs;
use crate::vision;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    text: TextArgs,
    /// Token ids, separated by commas. They never go through the chat template.
    #[arg(long, value_name = "IDS", group = "input", value_parser = ids)]
    prompt_ids: Option<Ids>,
    /// Continue the text as it is, without the chat template. Only then does text such as <|im_end|>
    /// become a control token.
    #[arg(long)]
    raw: bool,
    /// A system message to put before the prompt.
    #[arg(long, value_name = "TEXT", conflicts_with_all = ["raw", "prompt_ids"])]
    system: Option<String>,
    /// A PNG, JPEG or WebP image to put before the text; repeat it for several. With --raw or
    /// --prompt-ids, a <|patch|> token in the prompt, or Qwen's <|image_pad|>, marks the place of each.
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,
    /// Print one JSON object in place of the text.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    request: RequestArgs,
}

#[derive(Clone)]
struct Ids(Vec<u32>);

fn ids(list: &str) -> Result<Ids> {
    let id = |text: &str| {
        text.trim().parse().ok().with_context(|| format!("`{text}` is not a token id"))
    };
    list.split(',').map(id).collect::<Result<_>>().map(Ids)
}

pub(crate) fn run(args: Args) -> Result<()> {
    let text = if args.raw {
        args.text.read()?
    } else {
        args.text.read_message(!args.image.is_empty())?
    };
    let images = args.image.iter().map(Image::open).collect::<Result<Vec<_>, _>>()?;
    let model = args.model.with_vision(vision::needed_if(!images.is_empty()));
    let (mut loaded, mut request) = args.request.prepare(|| model.load())?;
    args.text.note_unread();
    let mut transcript = Transcript::default();
    request.prompt = match args.prompt_ids {
        Some(Ids(ids)) => ids,
        None if args.raw => loaded.engine.tokenizer().encode_document(&text),
        None => {
            transcript = chat_of(&loaded.engine)?.transcript();
            let system = args.system.map(Message::system);
            let user = Message::user(text).with_images(images.len());
            chat_prompt(&loaded.engine, &Vec::from_iter(system.into_iter().chain([user])))?
        }
    };
    request.images = images;
    request.prompt = loaded.engine.expand_images(&request)?;
    answer(&mut loaded, &request, Showing { transcript, as_json: args.json, ..Showing::default() })
        .map(drop)
}
