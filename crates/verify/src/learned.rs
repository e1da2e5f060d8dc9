//! What a planner has learned, as a few lines of text.
//!
//! Each line is a name and some numbers. The first gives the version, and the last is `end`, so that
//! a text which was cut short is refused.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use crate::guess::Weights;
use crate::plan::{Gains, Pace, Slopes, Standings};

const HEADING: &str = "blockdraft-planner";
/// It rises whenever a number changes its meaning, as with a new feature.
const VERSION: u32 = 1;

/// What a [`Planner`](crate::Planner) has learned: the shapes of its cost curves, the weights behind
/// its chances, what drafts have gained, which of two drafters leads, and the usual step.
/// It holds no text and no token.
///
/// `to_string` writes it, and `parse` reads it back exactly.
///
/// ```
/// # use blockdraft_verify::Planner;
/// # let (earlier, mut later) = (Planner::new(1000, 1), Planner::new(1000, 1));
/// let text = earlier.learned().to_string();
/// later.restore(&text.parse()?);
/// # Ok::<(), blockdraft_verify::LearnedError>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct Learned {
    pub(crate) pace: Pace<f32>,
    pub(crate) gains: Gains<f32>,
    pub(crate) weights: Weights,
    pub(crate) pass_slopes: Slopes,
    pub(crate) draft_slopes: Slopes,
    pub(crate) standings: Standings,
}

/// Why a text is not a [`Learned`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LearnedError {
    /// Another release wrote it.
    #[error("the planner's values are of version {found}, but this release reads {VERSION}")]
    Version {
        /// The version that it gives.
        found: u32,
    },
    /// A line is missing or out of place, or has other than its count of finite numbers.
    #[error("line {line} of the planner's values should be `{name}` and {count} finite numbers")]
    Line {
        /// Its number, from 1.
        line: usize,
        /// The name that should start it.
        name: &'static str,
        /// How many numbers should follow.
        count: usize,
    },
}

impl fmt::Display for Learned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut line = |name: &str, numbers: &[f32]| {
            f.write_str(name)?;
            numbers.iter().try_for_each(|number| write!(f, " {number}"))?;
            writeln!(f)
        };
        line(HEADING, &[VERSION as f32])?;
        line("tokens-in-a-step", &[self.pace.tokens])?;
        line("rows-in-a-step", &[self.pace.rows])?;
        line("draft-time-share", &[self.pace.draft_time_share])?;
        line("gain-by-confidence", &self.gains.by_confidence)?;
        line("gain-by-position", &self.gains.by_position)?;
        self.weights.iter().try_for_each(|weights| line("weights", weights))?;
        for (name, bands) in [("pass", &self.pass_slopes), ("draft", &self.draft_slopes)] {
            for (&band, slopes) in bands {
                line(&format!("{name}-band"), &[band as f32])?;
                line(&format!("{name}-slopes"), slopes)?;
            }
        }
        for (&band, standing) in &self.standings.0 {
            line("contest-band", &[band as f32])?;
            line("contest-standing", standing)?;
        }
        line("end", &[])
    }
}

impl FromStr for Learned {
    type Err = LearnedError;

    fn from_str(text: &str) -> Result<Self, LearnedError> {
        let mut lines = Lines { rest: text.lines().peekable(), read: 0 };
        let found = lines.number(HEADING)? as u32;
        if found != VERSION {
            return Err(LearnedError::Version { found });
        }
        let mut learned = Learned {
            pace: Pace {
                tokens: lines.number("tokens-in-a-step")?,
                rows: lines.number("rows-in-a-step")?,
                draft_time_share: lines.number("draft-time-share")?,
            },
            gains: Gains {
                by_confidence: lines.numbers("gain-by-confidence")?,
                by_position: lines.numbers("gain-by-position")?,
            },
            weights: Weights::default(),
            pass_slopes: Slopes::new(),
            draft_slopes: Slopes::new(),
            standings: Standings::default(),
        };
        for weights in &mut learned.weights {
            *weights = lines.numbers("weights")?;
        }
        learned.pass_slopes = lines.bands("pass-band", "pass-slopes")?;
        learned.draft_slopes = lines.bands("draft-band", "draft-slopes")?;
        learned.standings = Standings(lines.bands("contest-band", "contest-standing")?);
        lines.numbers::<0>("end")?;
        Ok(learned)
    }
}

struct Lines<'a> {
    rest: std::iter::Peekable<std::str::Lines<'a>>,
    /// How many have been read.
    read: usize,
}

impl Lines<'_> {
    fn numbers<const N: usize>(&mut self, name: &'static str) -> Result<[f32; N], LearnedError> {
        self.read += 1;
        let mut words = self.rest.next().unwrap_or_default().split_whitespace();
        let is_named = words.next() == Some(name);
        let finite = |word: &str| word.parse().ok().filter(|number: &f32| number.is_finite());
        let numbers: Option<Vec<f32>> = words.map(finite).collect();
        let numbers = numbers.filter(|_| is_named).and_then(|numbers| numbers.try_into().ok());
        numbers.ok_or(LearnedError::Line { line: self.read, name, count: N })
    }

    fn number(&mut self, name: &'static str) -> Result<f32, LearnedError> {
        self.numbers(name).map(|[number]| number)
    }

    fn bands<const N: usize>(
        &mut self,
        band: &'static str,
        values: &'static str,
    ) -> Result<BTreeMap<u32, [f32; N]>, LearnedError> {
        let mut bands = BTreeMap::new();
        while self.rest.peek().is_some_and(|line| line.starts_with(band)) {
            // No load is in a higher band, and this bounds how many there are.
            let band = (self.number(band)? as u32).min(usize::BITS - 1);
            bands.insert(band, self.numbers(values)?);
        }
        Ok(bands)
    }
}
