//! A report as rows of text, which the terminal and the HTML page share.

use super::report::{Figures, Ratio, Report};
use crate::output::size;

/// The first row is the heading.
pub(super) type Table = Vec<Vec<String>>;
/// A heading, what it means, and its cell.
type Column = (&'static str, &'static str, fn(&Figures) -> String);

const COLUMNS: [Column; 12] = [
    ("", "", |f| f.contender.clone()),
    (
        "session s",
        "the seconds of a whole session of an agent, with the reading of its prompts",
        |f| number(f.session_seconds, 1),
    ),
    ("tokens/s", "tokens written in a second, after the first", |f| number(f.tokens_per_second, 1)),
    (
        "× plain",
        "times as fast as plain decoding, which guesses nothing. Brackets hold the middle half of several rounds",
        |f| ratio(f, f.against_plain),
    ),
    ("× MTP", "the same against the drafter that comes with the model, its MTP head", |f| {
        ratio(f, f.against_mtp)
    }),
    ("τ", "the tokens that each pass of the model gives; plain decoding gets 1", |f| {
        number(f.tau, 2)
    }),
    (
        "% at 1/2/4/8",
        "the share of passes in which at least so many guesses were right",
        acceptance,
    ),
    ("width", "the tokens that a pass checks: the last one, and the guesses", |f| {
        number(f.mean_width, 1)
    }),
    ("draft ms", "the time spent guessing, for each pass", |f| number(f.draft_ms, 2)),
    ("verify ms", "the time of a pass", |f| number(f.verify_ms, 2)),
    ("first token ms", "the wait for a reply to start", |f| number(Some(f.first_token_ms), 0)),
    ("differing", "replies that are not plain decoding's; only another engine's may be", |f| {
        f.differing_replies.to_string()
    }),
];
const OVERALL: [(&str, &str); 2] = [
    ("× plain, overall", "the geometric mean over the workloads"),
    ("extra memory", "what a drafter adds, with 4,096 tokens of context"),
];

fn number(value: Option<f64>, decimals: usize) -> String {
    value.map_or("-".to_owned(), |value| format!("{value:.decimals$}"))
}

fn ratio(figures: &Figures, ratio: Option<Ratio>) -> String {
    match ratio {
        Some(Ratio { value, lower_quartile, upper_quartile, .. }) if figures.trials > 1 => {
            format!("{value:.2} ({lower_quartile:.2}-{upper_quartile:.2})")
        }
        _ => number(ratio.map(|own| own.value), 2),
    }
}

/// Those that have a figure for any of `results`.
fn columns(results: &[Figures]) -> impl Iterator<Item = &Column> + Clone {
    COLUMNS.iter().filter(|(.., cell)| results.iter().any(|f| cell(f) != "-"))
}

fn acceptance(figures: &Figures) -> String {
    let share = |position: usize| figures.acceptance_by_position.get(position - 1).unwrap_or(&0.0);
    match figures.acceptance_by_position.is_empty() {
        true => "-".to_owned(),
        false => [1, 2, 4, 8].map(|position| format!("{:.0}", 100.0 * share(position))).join("/"),
    }
}

impl Report {
    /// The results of each scenario.
    pub(super) fn scenarios(&self) -> impl Iterator<Item = &[Figures]> {
        self.results.chunks(self.contenders.len())
    }

    pub(super) fn title(&self) -> String {
        let Report { model, device, temperature, seed, max_tokens, .. } = self;
        let sampling = match *temperature > 0.0 {
            true => format!("temperature {temperature}, seed {seed}"),
            false => "greedy".to_owned(),
        };
        format!("{model} on {device}; {sampling}; up to {max_tokens} tokens")
    }

    pub(super) fn scenario_table(results: &[Figures]) -> Table {
        let heading = columns(results).map(|column| column.0.to_owned()).collect();
        let rows = results.iter().map(|f| columns(results).map(|(.., cell)| cell(f)).collect());
        [heading].into_iter().chain(rows).collect()
    }

    pub(super) fn overall_table(&self) -> Table {
        let heading = ["", OVERALL[0].0, OVERALL[1].0].map(str::to_owned).to_vec();
        let rows = self.contenders.iter().map(|overall| {
            let memory =
                overall.memory_bytes.map_or("-".to_owned(), |bytes| size(bytes).to_string());
            vec![overall.name.clone(), number(overall.against_plain, 2), memory]
        });
        [heading].into_iter().chain(rows).collect()
    }

    /// What comes before the command to run.
    pub(super) fn verdict(&self) -> Option<String> {
        let ratio = self.advice.as_ref()?.against_plain;
        let same = if self.same_tokens { ", with the same replies" } else { "" };
        Some(format!(
            "Fastest here, at {ratio:.2} times plain decoding{same}. Use these flags with serve, launch, chat or generate:"
        ))
    }

    /// Each heading that is shown, with its meaning.
    pub(super) fn terms(&self) -> Vec<(&'static str, &'static str)> {
        columns(&self.results).skip(1).map(|column| (column.0, column.1)).chain(OVERALL).collect()
    }

    pub(super) fn text(&self) -> String {
        let tables =
            self.scenarios().map(|results| (results[0].scenario(), Self::scenario_table(results)));
        let tables = tables.chain([("overall".to_owned(), self.overall_table())]);
        let sections = tables.map(|(title, mut table)| {
            table[0][0] = title;
            aligned(&table)
        });
        let advice = self
            .verdict()
            .zip(self.advice.as_ref())
            .map(|(verdict, own)| format!("{verdict}\n\n    {}", own.command));
        let terms = Vec::from_iter(
            self.terms().iter().map(|(term, meaning)| format!("{term:<18}{meaning}")),
        )
        .join("\n");
        let parts = advice.into_iter().chain([self.title()]).chain(sections).chain([terms]);
        Vec::from_iter(parts).join("\n\n")
    }
}

fn aligned(table: &Table) -> String {
    let width =
        |column: usize| table.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let cell = |(column, text): (usize, &String)| match (column, width(column)) {
        (0, width) => format!("{text:<width$}"),
        (_, width) => format!("  {text:>width$}"),
    };
    Vec::from_iter(table.iter().map(|row| String::from_iter(row.iter().enumerate().map(cell))))
        .join("\n")
}
