//! What speculation did for a reply, in plain words.

use blockdraft_runtime::{Reply, Request};

use crate::model_args::Loaded;

/// A shorter reply says too little.
const LEAST_STEPS: usize = 8;
/// Below this, a gain is hardly felt.
const SMALL_GAIN: f64 = 1.2;

/// The words for the closing line, if it can be told.
pub(crate) fn verdict(gain: Option<f64>) -> String {
    match gain {
        None => String::new(),
        Some(0.95..1.05) => "; about as fast as plain decoding".to_owned(),
        Some(gain) => format!("; about {gain:.1} times as fast as plain decoding"),
    }
}

pub(crate) fn of(loaded: &Loaded, reply: &Reply) -> Option<f64> {
    loaded
        .engine
        .gain_of(reply)
        .filter(|_| !loaded.drafters.is_empty() && reply.steps >= LEAST_STEPS)
}

/// What would help, if the gain was small.
pub(crate) fn advice(loaded: &Loaded, request: &Request, gain: Option<f64>) -> Option<String> {
    gain.filter(|&gain| gain < SMALL_GAIN)?;
    let has_neural = loaded.drafters.iter().any(|name| name != "lookup");
    Some(match loaded.published {
        _ if request.width.is_some() => "without --width, each step gets the width that pays".to_owned(),
        Some(id) => format!("this model has a drafter that guesses better: add --draft {id}"),
        None if !has_neural => "lookup only guesses text that repeats; a drafter for this model, given with --draft, guesses new text too".to_owned(),
        None if request.sampling.temperature > 0.5 => "sampled text is harder to guess; a lower --temperature is faster".to_owned(),
        None => "this text was hard to guess; code, maths and edits gain most, and `blockdraft bench` compares drafters".to_owned(),
    })
}

#[cfg(test)]
#[test]
fn a_loss_is_told_as_plainly_as_a_gain() {
    let said = [None, Some(0.72), Some(1.02), Some(2.64)].map(verdict);
    assert!(said[0].is_empty() && said[1].contains("0.7 times") && said[3].contains("2.6 times"));
    assert!(said[2].ends_with("about as fast as plain decoding"));
}
