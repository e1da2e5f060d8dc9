//! `blockdraft models`

use anyhow::Result;
use blockdraft_hub::{Keeper, Use, Vision, Wanted};
use serde_json::json;

use crate::drafters;
use crate::hub::hub;
use crate::output::{note, print, size};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show what is in the Hugging Face cache, and what Ollama and LM Studio have. --model takes these names.
    #[command(alias = "ls")]
    List {
        /// Print one JSON object.
        #[arg(long)]
        json: bool,
    },
    /// Download a model, with its drafter and its vision tower.
    Pull {
        /// A hub id, such as owner/repo:Q4_K_M.
        model: String,
        /// As for generate [default: auto]
        #[arg(long, value_name = "DRAFTER")]
        draft: Vec<String>,
        /// Leave out its vision tower.
        #[arg(long)]
        no_vision: bool,
    },
    /// Delete models from the cache. Ollama's and LM Studio's files are never touched.
    #[command(alias = "remove")]
    Rm {
        /// Their names, as the list has them.
        #[arg(required = true, value_name = "MODEL")]
        models: Vec<String>,
    },
}

pub(crate) fn run(args: Args) -> Result<()> {
    match args.command.unwrap_or(Command::List { json: false }) {
        Command::List { json } => list(json),
        Command::Pull { model, draft, no_vision } => {
            let vision = if no_vision { Vision::No } else { Vision::IfAny };
            let files = hub().files(
                &model,
                &Wanted::default().draft(drafters::choice(&draft)?).vision(vision),
            )?;
            let name = files.target.hub_id().unwrap_or(model);
            let drafter = files.drafters.neural.as_ref().map(|_| ", with a drafter");
            let tower = files.tower.as_ref().map(|_| ", and takes images");
            print(format_args!(
                "{name} is ready{}",
                String::from_iter(drafter.into_iter().chain(tower))
            ))
        }
        Command::Rm { models } => models.iter().try_for_each(|name| {
            let freed = hub().remove(name)?;
            print(format_args!("removed {name}, which frees {}", size(freed as usize)))
        }),
    }
}

fn list(as_json: bool) -> Result<()> {
    let (mut models, mut drafters) = (Vec::new(), Vec::new());
    let mut rows = vec![["NAME", "SIZE", "FROM", "DRAFTER"].map(String::from)];
    for stored in hub().stored() {
        let from = stored.keeper.to_string();
        let mut entry = json!({ "name": stored.name, "bytes": stored.bytes, "source": from, "path": stored.path.to_string_lossy() });
        let (list, remark) = match hub().use_of(&stored) {
            Use::Model(drafter) => {
                entry["drafter"] = json!(drafter);
                (&mut models, drafter.unwrap_or_else(|| "lookup alone".to_owned()))
            }
            Use::Drafter => (&mut drafters, "(it is one)".to_owned()),
            // The cache is shared with every other kind of model.
            Use::Unusable(_) if stored.keeper == Keeper::Cache && stored.path.is_dir() => continue,
            Use::Unusable(cause) => {
                entry["problem"] = cause.to_string().into();
                (&mut models, "(it does not run here)".to_owned())
            }
            _ => continue,
        };
        list.push(entry);
        rows.push([stored.name, size(stored.bytes as usize).to_string(), from, remark]);
    }
    if as_json {
        return print(json!({ "models": models, "drafters": drafters }));
    }
    if rows.len() == 1 {
        note("There are no models yet; `blockdraft models pull OWNER/REPO` downloads one.");
        return Ok(());
    }
    let [a, b, c] = [0, 1, 2]
        .map(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    rows.iter().try_for_each(|[name, bytes, from, drafter]| {
        print(format_args!("{name:a$}  {bytes:>b$}  {from:c$}  {drafter}"))
    })
}
