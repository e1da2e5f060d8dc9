//! A report as one HTML page, with no script and no outside asset.

use anyhow::Result;
use blockdraft_runtime::Source;
use serde_json::{Value, json};

use super::report::{Figures, Report};

const TEMPLATE: &str = include_str!("../../../assets/bench.html");
/// The acceptance plot stops here, or the first positions could not be told apart.
const MOST_POSITIONS: usize = 16;

fn contender(figures: &Figures) -> Value {
    let class = |source: Option<Source>| match source {
        None => "target",
        Some(Source::Lookup) => "lookup",
        Some(Source::Both) => "both",
        Some(_) => "neural",
    };
    let is_drafted = figures.sample.iter().any(|run| run.1.is_some());
    let runs = figures.sample.iter().filter(|_| is_drafted);
    json!({
        "name": figures.contender,
        "ratio": figures.against_plain,
        "has_spread": figures.trials > 1,
        "acceptance": Vec::from_iter(figures.acceptance_by_position.iter().take(MOST_POSITIONS)),
        "sample": Vec::from_iter(runs.map(|(text, source)| json!([text, class(*source)]))),
    })
}

pub(super) fn render(report: &Report) -> Result<String> {
    let ratios = report.results.iter().filter_map(|figures| figures.against_plain);
    let scenarios = report.scenarios().map(|results| {
        json!({
            "title": results[0].scenario(),
            "table": Report::scenario_table(results),
            "contenders": Vec::from_iter(results.iter().map(contender)),
        })
    });
    let values = json!({
        "version": report.version,
        "title": report.title(),
        "verdict": report.verdict(),
        "advice": report.advice,
        "terms": report.terms(),
        "overall": report.overall_table(),
        "scenarios": Vec::from_iter(scenarios),
        "largest": ratios.map(|ratio| ratio.upper_quartile.max(ratio.value)).fold(1.0, f64::max),
        "positions": MOST_POSITIONS,
    });
    // The name's extension makes the template escape every value.
    let values = minijinja::Value::from(minijinja::value::Serde(&values));
    Ok(minijinja::Environment::new().render_named_str("bench.html", TEMPLATE, values)?)
}
