//! The value of `--device`, and what is said of a model that is spread over several.

use anyhow::{Context, Result, bail, ensure};
use blockdraft_runtime::{Device, Share};
use serde_json::{Map, Value};

/// A kind of device, and the cards to use if it has several.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Devices {
    pub(crate) kind: Device,
    pub(crate) cards: Vec<usize>,
}

impl std::fmt::Display for Devices {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let cards = Vec::from_iter(self.cards.iter().map(usize::to_string)).join(",");
        write!(f, "{}{}{cards}", self.kind, if cards.is_empty() { "" } else { ":" })
    }
}

pub(crate) fn parse(text: &str) -> Result<Devices> {
    let (name, list) = text.split_once(':').map_or((text, None), |(name, list)| (name, Some(list)));
    let all = [Device::Auto, Device::Cpu, Device::Cuda, Device::CudaEmulated];
    let Some(kind) = all.into_iter().find(|kind| kind.name() == name) else {
        bail!("the devices are auto, cpu, cuda, and cards by number, as in cuda:0,1");
    };
    ensure!(list.is_none() || name.starts_with("cuda"), "only cards have numbers, as in cuda:0,1");
    let mut cards = Vec::new();
    for number in list.into_iter().flat_map(|list| list.split(',')) {
        // People also write cuda:0,cuda:1.
        let digits = number.trim().trim_start_matches(name).trim_start_matches(':');
        let card =
            digits.parse().ok().with_context(|| format!("`{number}` is not a card's number"))?;
        ensure!(!cards.contains(&card), "card {card} is named twice");
        cards.push(card);
    }
    Ok(Devices { kind, cards })
}

/// The bytes of the weights on each device.
pub(crate) fn placement_json(shares: &[Share]) -> Value {
    Map::from_iter(shares.iter().map(|share| (share.name(), share.plan.weight_bytes().into())))
        .into()
}

#[cfg(test)]
#[test]
fn cards_are_named_in_order_and_once() {
    for (text, cards) in
        [("cuda", &[][..]), ("cuda:1", &[1]), ("cuda:1, 0", &[1, 0]), ("cuda:0,cuda:2", &[0, 2])]
    {
        assert_eq!(parse(text).unwrap(), Devices { kind: Device::Cuda, cards: cards.to_vec() });
    }
    for text in
        ["", "gpu", "external", "cpu:0", "auto:0", "cuda:", "cuda:0,", "cuda:-1", "cuda:0,0"]
    {
        assert!(parse(text).is_err(), "{text}");
    }
}
