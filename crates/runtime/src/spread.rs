//! What to try when one device cannot hold a whole model.

use blockdraft_decode::Placed;

use crate::{Arrangement, Device, EngineBuilder, MemoryPlan, Result, Saving, card, host};

/// A model that needs the host anyway gets room for this many tokens, which agents need, if it can.
const SPILLED_CONTEXT: usize = 32_768;
/// One that is larger than the host's memory gives its cache one in this many of those bytes, and its experts the rest.
const PAGED_CACHE_SHARE: usize = 8;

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
            match card::place(&builder.setup, &cards, tokens, may_use_host) {
                Ok(Some(placed)) => {
                    return Ok(builder.arranged([&lost[..], savings].concat(), placed));
                }
                // An MTP head that cannot load is only a way that does not help.
                Err(error) if savings.is_empty() => return Err(error),
                _ => {}
            }
        }
        Ok(whole)
    }

    /// The same on the host alone, which reads experts from the file if it has no room for all.
    pub(crate) fn on_host(
        self,
        budget: usize,
        rehearse: fn(&Self, usize) -> Result<MemoryPlan>,
    ) -> Result<Arrangement<'a>> {
        let whole = self.device(Device::Cpu).least_saving(None, budget, rehearse)?;
        let (builder, plan, least) =
            (whole.builder, &whole.shares[0].plan, whole.builder.least_tokens()?);
        if whole.max_context() >= least {
            return Ok(whole);
        }
        let modest = plan.max_context(plan.total_bytes(least) + budget / PAGED_CACHE_SHARE);
        let modest = modest.min(builder.wanted_context()?).min(SPILLED_CONTEXT);
        for tokens in builder.setup.context.into_iter().chain([modest, least]) {
            if let Some(placed) = host::place(&builder.setup, budget, tokens)? {
                return Ok(builder.arranged(whole.savings, placed));
            }
        }
        Ok(whole)
    }

    fn arranged(self, savings: Vec<Saving>, Placed { split, shares }: Placed) -> Arrangement<'a> {
        Arrangement { builder: self, savings, shares, split: Some(split) }
    }
}
