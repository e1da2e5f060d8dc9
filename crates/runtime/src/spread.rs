//! When to use more than one card, and the host beside them.

use blockdraft_decode::Placed;

use crate::{Arrangement, Device, EngineBuilder, Result, Saving, Share, card, host};

/// A model that needs the host anyway gets room for this many tokens, which agents need, if it can.
const SPILLED_CONTEXT: usize = 32_768;

/// Each card's number and budget, in the order of their layers.
pub(crate) type Budgets = Vec<(usize, usize)>;

impl<'a> EngineBuilder<'a> {
    /// The fastest arrangement that fits, or else the whole model on the first card, which does not.
    /// `more_cards` gives those that [`Device::Auto`] takes when the first is too small.
    pub(crate) fn on_cards(
        self,
        mut cards: Budgets,
        more_cards: impl FnOnce() -> Result<Budgets>,
    ) -> Result<Arrangement<'a>> {
        let named = self.device(self.device.or_card());
        let whole = named.least_saving(Some(cards[0].0), cards[0].1, Self::rehearse)?;
        let (least, wanted) = (self.least_tokens()?, self.wanted_context()?);
        let (base, lost) = match &whole.savings[..] {
            [lost @ Saving::UnusableDrafter(_), ..] => {
                (named.without_drafter(), vec![lost.clone()])
            }
            _ => (named, Vec::new()),
        };
        let enough = if cards.len() == 1 { least } else { least.max(wanted) };
        if whole.savings == lost && whole.max_context() >= enough {
            return Ok(whole);
        }
        if self.device == Device::Auto {
            cards.extend(more_cards()?);
        }

        // Each attempt has its settings, what they give up, its tokens, and whether it may use the host.
        let mut attempts = Vec::new();
        let ways = [vec![(base, Vec::new())], base.lighter()].concat();
        let each_way =
            |tokens, may_use_host| ways.iter().map(move |way| (way, tokens, may_use_host));
        if cards.len() > 1 {
            let all: usize =
                cards.iter().map(|&(_, budget)| budget.saturating_sub(card::DRIVER_BYTES)).sum();
            let most = base.rehearse(0)?.max_context(all + card::DRIVER_BYTES).min(wanted);
            let fewer = std::iter::successors(Some(most), |tokens| Some(tokens * 3 / 4));
            attempts.extend(
                fewer.take_while(|&tokens| tokens > least).map(|own| (&ways[0], own, false)),
            );
            attempts.extend(each_way(least, false));
        }
        if whole.max_context() < least {
            let roomy = Some(wanted.min(SPILLED_CONTEXT)).filter(|&tokens| tokens > least);
            attempts.extend(roomy.map(|tokens| (&ways[0], tokens, true)));
            attempts.extend(each_way(least, true));
        }
        for ((builder, savings), tokens, may_use_host) in attempts {
            let host = host::budget();
            match card::place(&builder.setup, (&cards, host), tokens, may_use_host) {
                Ok(Some(placed)) => {
                    let savings = [&lost[..], savings].concat();
                    return Ok(builder.arranged(savings, placed, (&cards, host)));
                }
                // An MTP head that cannot load is only a way that does not help.
                Err(error) if savings.is_empty() => return Err(error),
                _ => {}
            }
        }
        Ok(whole)
    }

    fn arranged(
        self,
        savings: Vec<Saving>,
        placed: Placed,
        (cards, host): (&Budgets, usize),
    ) -> Arrangement<'a> {
        let Placed { split, plans } = placed;
        let share = |(device, plan): (usize, _)| {
            let card = cards.get(device);
            Share {
                card: card.map(|own| own.0),
                layers: split.layers[device],
                expert_layers: if card.is_none() { split.lent_experts } else { 0 },
                budget: card.map_or(host, |own| own.1),
                plan,
            }
        };
        let shares = plans.into_iter().map(share).collect();
        Arrangement { builder: self, savings, shares, split: Some(split) }
    }
}
