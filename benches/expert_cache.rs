//! The share of a real mixture's expert reads that a card would serve.
//!
//!     cargo run --release -p blockdraft-benches --example expert_cache -- MODEL PROMPTS.jsonl...
//!
//! It answers the first prompts of each file on the CPU, taking the files in turn, and replays the routes
//! through the card's books.

use std::sync::mpsc;

use blockdraft_backend::ExpertCache;
use blockdraft_cpu::{Cpu, Isa};
use blockdraft_decode::{Decoder, Request, Setup};
use blockdraft_formats::Checkpoint;
use blockdraft_text::Message;

const PROMPTS_EACH: usize = 6;
const REPLY_TOKENS: usize = 160;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;
/// One layer's experts for each row of a text in turn, and whether that is a prompt.
type Text = (Vec<Vec<usize>>, bool);

/// Returns each layer's texts, and the number of experts.
fn record(model: &str, files: &[String]) -> Result<(Vec<Vec<Text>>, usize)> {
    let (target, (sender, routes)) = (Checkpoint::open(model)?, mpsc::channel());
    let mut cpu = Cpu::new(Isa::best(), Cpu::default_threads())?;
    cpu.watch_routes(move |experts| sender.send(experts.to_vec()).expect("it is read"));
    let mut decoder = Decoder::load(cpu, &Setup::new(&target))?;
    let (config, files) = (decoder.config().clone(), files.iter().map(std::fs::read_to_string));
    let ([all, active], files) =
        (config.expert_weights(), files.collect::<std::io::Result<Vec<_>>>()?);
    let (chosen, mut layers) =
        (config.experts() * active / all.max(1), vec![Vec::new(); config.layers]);
    for line in
        (0..PROMPTS_EACH).flat_map(|own| files.iter().filter_map(move |file| file.lines().nth(own)))
    {
        let entry: serde_json::Value = serde_json::from_str(line)?;
        let mut request = Request::new(Vec::new());
        request.max_tokens = Some(REPLY_TOKENS);
        let messages = [Message::user(entry["prompt"].as_str().ok_or("a line has no prompt")?)];
        decoder.chat_with(&messages, request)?.try_for_each(|piece| piece.map(drop))?;
        let mut texts = vec![[(Vec::new(), true), (Vec::new(), false)]; config.layers];
        for (layer, pass) in (0..config.layers).cycle().zip(routes.try_iter()) {
            texts[layer][usize::from(pass.len() == chosen)]
                .0
                .extend(pass.chunks(chosen).map(<[_]>::to_vec));
        }
        layers.iter_mut().zip(texts).for_each(|(all, own)| all.extend(own));
    }
    Ok((layers, config.experts()))
}

fn uses_of(rows: &[Vec<usize>]) -> Vec<(usize, usize)> {
    let mut experts = rows.concat();
    experts.sort_unstable();
    experts.chunk_by(|one, next| one == next).map(|run| (run[0], run.len())).collect()
}

fn main() -> Result<()> {
    let args = Vec::from_iter(std::env::args().skip(1));
    let (model, files) = args.split_first().ok_or("give a model, and files of prompts")?;
    let (layers, experts) = record(model, files)?;
    let rows = |is_prompt| {
        layers[0].iter().filter(|own| own.1 == is_prompt).map(|own| own.0.len()).sum::<usize>()
    };
    println!("{} tokens of prompts, and {} of replies", rows(true), rows(false));
    println!(
        "| Room for | Rows a step | Fixed, by layer | Fixed, best in hindsight | Cache | Copies a layer and step | Prompts' rows on the card |"
    );
    println!("|---|---|---|---|---|---|---|");
    for (slots, width) in
        [4, 2].into_iter().flat_map(|part| [1, 8].map(|width| (experts / part, width)))
    {
        let [
            mut reads,
            mut served,
            mut best,
            mut copies,
            mut steps,
            mut prompt_rows,
            mut prompt_served,
        ] = [0; 7];
        for texts in &layers {
            let (mut cache, mut counts) = (ExpertCache::new(slots, experts), vec![0; experts]);
            for (rows, is_prompt) in texts {
                for pass in rows.chunks(if *is_prompt { 512 } else { width }) {
                    let uses = uses_of(pass);
                    let deal = cache.deal(&uses, pass.len());
                    if *is_prompt {
                        let on_card = uses
                            .iter()
                            .filter(|own| deal.on_card.iter().any(|other| other.0 == own.0));
                        prompt_served += on_card.map(|own| own.1).sum::<usize>();
                        prompt_rows += pass.concat().len();
                        continue;
                    }
                    uses.iter().for_each(|own| counts[own.0] += 1);
                    // An expert that had to be copied was read from the host's memory too.
                    served += deal.on_card.len() - deal.fetched.len();
                    (reads, copies, steps) =
                        (reads + uses.len(), copies + deal.fetched.len(), steps + 1);
                }
            }
            counts.sort_unstable();
            best += counts[experts - slots..].iter().sum::<usize>();
        }
        let [fixed, best, served, prompts] =
            [(slots, experts), (best, reads), (served, reads), (prompt_served, prompt_rows)]
                .map(|(part, all)| format!("{:.0}%", 100.0 * part as f64 / all as f64));
        let copies = copies as f64 / steps as f64;
        println!(
            "| {slots} of {experts} | {width} | {fixed} | {best} | {served} | {copies:.2} | {prompts} |"
        );
    }
    Ok(())
}
