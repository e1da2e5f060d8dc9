//! The settings of a reply that all the APIs share. Each is honoured or refused, and never ignored.

use std::collections::BTreeMap;

use blockdraft_runtime::Sampling;
use serde_json::Value;

use crate::body::Field;
use crate::error::{ApiError, Result};
use crate::generation::Ask;
use crate::limits;
use crate::relay::Reading;
use crate::state::State;

/// Other engines' options, each with the number that turns it off. So does anything empty or false.
const UNSUPPORTED: &[(&str, f64)] = &[
    ("allowed_token_ids", 0.0),
    ("bad_words", 0.0),
    ("dry_multiplier", 0.0),
    ("dynatemp_range", 0.0),
    ("grammar", 0.0),
    ("guided_choice", 0.0),
    ("guided_grammar", 0.0),
    ("guided_json", 0.0),
    ("guided_regex", 0.0),
    ("json_schema", 0.0),
    ("length_penalty", 1.0),
    ("min_tokens", 0.0),
    ("mirostat", 0.0),
    ("mirostat_mode", 0.0),
    ("no_repeat_ngram_size", 0.0),
    ("prompt_logprobs", -1.0),
    ("stop_token_ids", 0.0),
    ("structured_outputs", 0.0),
    ("tfs_z", 1.0),
    ("top_a", 0.0),
    ("top_n_sigma", -1.0),
    ("typical_p", 1.0),
    ("use_beam_search", 0.0),
    ("xtc_probability", 0.0),
];

pub(super) fn is_on(field: &Field<'_>, off: f64) -> bool {
    match field.value {
        Value::Null => false,
        Value::Bool(is_on) => *is_on,
        Value::Number(number) => number.as_f64() != Some(off),
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(map) => !map.is_empty(),
    }
}

pub(super) fn refuse_if_on(field: &Field<'_>, off: f64) -> Result<()> {
    if is_on(field, off) { Err(field.refuse("is not supported")) } else { Ok(()) }
}

/// All but the prompt. The APIs name their limit and their stop strings differently.
pub(super) fn ask(
    state: &State,
    body: &Field<'_>,
    max_tokens: Option<usize>,
    stops: &Field<'_>,
) -> Result<Ask> {
    UNSUPPORTED.iter().try_for_each(|&(key, off)| refuse_if_on(&body.at(key), off))?;
    let mut request = state.defaults.clone();
    read_sampling(body, &mut request.sampling)?;
    read_penalty_window(state, &body.at("repeat_last_n"), &mut request.sampling)?;
    request.max_tokens = max_tokens.or(request.max_tokens);
    request.ignore_eos = body.at("ignore_eos").get()?.unwrap_or(request.ignore_eos);
    if body.at("speculate").get()? == Some(false) {
        request.width = Some(1);
    }
    #[cfg(feature = "scripted")]
    if let Some(script) = body.at("script").get()? {
        let tokens = state.intake.tokenizer().encode(script);
        let tokens = String::from_iter(tokens.iter().map(|token| format!(" <[{token}]>")));
        request.grammar = Some(state.compile(&format!("start:{tokens}"))?);
    }
    let default_stops = std::mem::take(&mut request.stops);
    let reading = Reading {
        stops: if stops.is_given() { read_stops(stops)? } else { default_stops },
        is_streamed: body.at("stream").or_default()?,
        ..Reading::default()
    };
    Ok(Ask { request, prompts: Vec::new(), choices: 1, reading })
}

fn read_sampling(body: &Field<'_>, sampling: &mut Sampling) -> Result<()> {
    for (field, setting) in [
        (body.at("temperature"), &mut sampling.temperature),
        (body.at("top_p"), &mut sampling.top_p),
        (body.at("min_p"), &mut sampling.min_p),
        (body.at("presence_penalty"), &mut sampling.presence_penalty),
        (body.at("frequency_penalty"), &mut sampling.frequency_penalty),
        (
            body.at("repetition_penalty").or(body.at("repeat_penalty")),
            &mut sampling.repetition_penalty,
        ),
    ] {
        *setting = field.get()?.unwrap_or(*setting);
    }
    // Other engines take -1 for no top-k, and for a random seed.
    let (top_k, seed) = (body.at("top_k"), body.at("seed"));
    let top_k = if *top_k.value == -1 { Some(0) } else { top_k.count(0, usize::MAX)? };
    sampling.top_k = top_k.unwrap_or(sampling.top_k);
    let seed = match seed.value.as_i64() {
        Some(signed) => (signed != -1).then_some(signed as u64),
        None => seed.get()?,
    };
    sampling.seed = seed.unwrap_or_else(|| fastrand::u64(..));

    let biases = body.at("logit_bias");
    for (token, bias) in biases.or_default::<BTreeMap<&str, f32>>()? {
        let token = token.parse().map_err(|_| {
            biases.refuse(format_args!("has the key {token}, which is no token id"))
        })?;
        sampling.logit_bias.push((token, bias));
    }
    sampling.validate().map_err(ApiError::invalid)
}

/// Penalties look back over the whole context, so a shorter window can be honoured only without them.
fn read_penalty_window(state: &State, window: &Field<'_>, sampling: &mut Sampling) -> Result<()> {
    let Sampling { repetition_penalty, presence_penalty, frequency_penalty, .. } = sampling;
    let has_penalty =
        (*repetition_penalty, *presence_penalty, *frequency_penalty) != (1.0, 0.0, 0.0);
    match window.get::<i64>()? {
        Some(0) => (*repetition_penalty, *presence_penalty, *frequency_penalty) = (1.0, 0.0, 0.0),
        Some(tokens @ 1..) if has_penalty && tokens < state.intake.context() as i64 => {
            return Err(window.refuse("is not supported with a penalty, unless it is 0 or -1"));
        }
        _ => {}
    }
    Ok(())
}

fn read_stops(field: &Field<'_>) -> Result<Vec<String>> {
    let stops: Vec<String> =
        if field.value.is_string() { vec![field.require()?] } else { field.require()? };
    if stops.len() > limits::STOPS || stops.iter().any(|stop| stop.len() > limits::STOP_BYTES) {
        return Err(field.refuse(format_args!(
            "may have {} strings of {} bytes",
            limits::STOPS,
            limits::STOP_BYTES
        )));
    }
    Ok(stops)
}
