//! An agent's settings, as commands for a POSIX shell.

use anyhow::{Context, Result};
use blockdraft_system::quoted;

use super::settings::{File, Settings};

/// The commands run in a subshell, so the shell that they are pasted into keeps its variables. They
/// have no comments, which an interactive zsh would run.
pub(super) fn write(program: &str, settings: &Settings) -> Result<String> {
    let (mut lines, mut words) = (Vec::new(), vec![program.to_owned()]);
    lines.extend(settings.hidden.iter().map(|name| format!("unset {name}")));
    for (name, value) in &settings.variables {
        lines.push(format!("export {name}={}", quoted(value)));
    }
    if !settings.files.is_empty() {
        lines.push("folder=$(mktemp -d) || exit".to_owned());
        lines.push(r#"trap 'rm -r "$folder"' EXIT"#.to_owned());
    }
    for File { flag, name, text } in &settings.files {
        lines.push(format!(r#"printf %s {} > "$folder/{name}""#, quoted(text)));
        words.push(format!(r#"{flag} "$folder/{name}""#));
    }
    for argument in &settings.arguments {
        let text = argument.to_str();
        words
            .push(quoted(text.with_context(|| format!("the argument {argument:?} is not UTF-8"))?));
    }
    lines.push(words.join(" "));
    Ok(format!("(\n  {}\n)", lines.join("\n  ")))
}
