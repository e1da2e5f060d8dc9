//! Files of prompts, in the forms that people save them in.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use crate::input::read_text;

const BUILT_IN: [(&str, &str); 5] = [
    ("chat", include_str!("../../../assets/prompts/chat.jsonl")),
    ("code", include_str!("../../../assets/prompts/code.jsonl")),
    ("edit", include_str!("../../../assets/prompts/edit.jsonl")),
    ("math", include_str!("../../../assets/prompts/math.jsonl")),
    ("languages", include_str!("../../../assets/prompts/languages.jsonl")),
];
const JSON_KINDS: [&str; 3] = ["jsonl", "ndjson", "json"];
/// Where common data sets keep a prompt, in order of preference.
const FIELDS: [&str; 10] = [
    "prompt",
    "messages",
    "conversations",
    "turns",
    "question",
    "instruction",
    "problem",
    "input",
    "text",
    "content",
];

/// Roles and their texts. There is at least one, and the last is not the assistant's.
pub(crate) type Prompt = Vec<(String, String)>;

pub(crate) struct Workload {
    pub(crate) name: String,
    pub(crate) prompts: Vec<Prompt>,
}

pub(super) fn built_in() -> Result<Vec<Workload>> {
    let read = |&(name, text): &(&str, _)| {
        Ok(Workload { name: name.to_owned(), prompts: parse(text, true)? })
    };
    BUILT_IN.iter().map(read).collect()
}

/// The text of the built-in prompts that are not `workload`'s own.
pub(super) fn filler_for(workload: &Workload) -> Result<String> {
    let prompts = built_in()?.into_iter().filter(|other| other.name != workload.name);
    Ok(prompts.flat_map(|other| other.prompts).flatten().map(|(_, text)| text + "\n\n").collect())
}

/// A workload for each file, and for each file of prompts in a folder.
pub(crate) fn read(paths: &[PathBuf]) -> Result<Vec<Workload>> {
    let mut workloads = Vec::<Workload>::new();
    for path in paths {
        for file in files_of(path).with_context(|| format!("cannot read {}", path.display()))? {
            let prompts = read_text(&file).and_then(|text| parse(&text, is_of(&file, &JSON_KINDS)));
            let prompts = prompts.with_context(|| format!("cannot read {}", file.display()))?;
            let stem = file.file_stem().unwrap_or_default().display().to_string();
            let is_taken = workloads.iter().any(|workload| workload.name == stem);
            let name = if is_taken { file.display().to_string() } else { stem };
            workloads.push(Workload { name, prompts });
        }
    }
    Ok(workloads)
}

fn is_of(file: &Path, kinds: &[&str]) -> bool {
    file.extension().is_some_and(|own| kinds.iter().any(|kind| own.eq_ignore_ascii_case(kind)))
}

fn files_of(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files = path.read_dir()?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    let is_hidden = |file: &Path| {
        file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
    };
    files.retain(|file| (is_of(file, &JSON_KINDS) || is_of(file, &["txt"])) && !is_hidden(file));
    files.sort();
    ensure!(!files.is_empty(), "it holds no .jsonl, .json or .txt file");
    Ok(files)
}

fn parse(text: &str, is_named_json: bool) -> Result<Vec<Prompt>> {
    // Files that were joined together have a byte order mark at each seam.
    let text = text.replace("\r\n", "\n").replace('\r', "\n").replace("\n\u{feff}", "\n");
    let text = text.trim_end_matches('\u{1a}');
    ensure!(!text.contains('\0'), "it has zero bytes, so it is not UTF-8 text");
    let first = serde_json::Deserializer::from_str(text).into_iter::<Value>().next();
    let is_json = is_named_json
        || text.trim_start().starts_with("{\"")
        || matches!(first, Some(Ok(value)) if value.is_object() || prompts_of(&value).is_ok() && value.is_array());
    let prompts = if is_json { parse_json(text)? } else { parse_plain(text) };
    ensure!(!prompts.is_empty(), "it holds no prompt");
    Ok(prompts)
}

/// A prompt on each line, unless lines of `---` separate them.
fn parse_plain(text: &str) -> Vec<Prompt> {
    let (lines, is_rule) = (Vec::from_iter(text.lines()), |line: &&str| line.trim() == "---");
    let pieces = match lines.iter().any(is_rule) {
        true => lines.split(is_rule).map(|piece| piece.join("\n")).collect(),
        false => Vec::from_iter(lines.iter().map(|&line| line.to_owned())),
    };
    let texts = pieces.iter().map(|piece| piece.trim()).filter(|text| !text.is_empty());
    texts.map(|text| vec![("user".to_owned(), text.to_owned())]).collect()
}

fn parse_json(text: &str) -> Result<Vec<Prompt>> {
    let (mut values, mut prompts) =
        (serde_json::Deserializer::from_str(text).into_iter(), Vec::new());
    while let Some(value) = values.next() {
        let line = || text[..values.byte_offset()].lines().count();
        let value: Value = value.context("it is not valid JSON Lines")?;
        prompts.extend(prompts_of(&value).with_context(|| format!("line {}", line()))?);
    }
    Ok(prompts)
}

/// One prompt, or a list of them.
fn prompts_of(value: &Value) -> Result<Vec<Prompt>> {
    match value.get("prompts").unwrap_or(value) {
        Value::Array(items) if !is_conversation(items) => items.iter().map(prompt_of).collect(),
        one => Ok(vec![prompt_of(one)?]),
    }
}

fn role_of(message: &Value) -> Option<&str> {
    Some(match message.get("role").or(message.get("from"))?.as_str()? {
        "human" => "user",
        "gpt" => "assistant",
        role => role,
    })
}

fn is_conversation(items: &[Value]) -> bool {
    !items.is_empty() && items.iter().all(|item| role_of(item).is_some())
}

fn prompt_of(value: &Value) -> Result<Prompt> {
    let mut prompt = match value {
        Value::String(text) => vec![("user".to_owned(), text.clone())],
        Value::Array(items) if is_conversation(items) => {
            items.iter().map(message_of).collect::<Result<_>>()?
        }
        // Later turns would need the replies between them.
        Value::Array(turns) if !turns.is_empty() => prompt_of(&turns[0])?,
        Value::Object(fields) => {
            let named = |name: &str| {
                let mut present = fields.iter().filter(|(_, value)| !value.is_null());
                present.find(|(key, _)| key.trim().eq_ignore_ascii_case(name)).map(|field| field.1)
            };
            let found = FIELDS.iter().find_map(|&name| Some((name, named(name)?)));
            match (found, named("input").and_then(Value::as_str).filter(|text| !text.is_empty())) {
                (Some(("instruction", Value::String(task))), Some(input)) => {
                    vec![("user".to_owned(), format!("{task}\n\n{input}"))]
                }
                (Some((_, value)), _) => prompt_of(value)?,
                (None, _) => bail!("an entry has none of the fields {}", FIELDS.join(", ")),
            }
        }
        other => bail!("a prompt must be text or messages, not {other}"),
    };
    while prompt.pop_if(|(role, _)| role == "assistant").is_some() {}
    ensure!(prompt.last().is_some_and(|(_, text)| !text.trim().is_empty()), "a prompt is empty");
    Ok(prompt)
}

fn message_of(message: &Value) -> Result<(String, String)> {
    let text = match message.get("content").or(message.get("value")) {
        Some(Value::String(text)) => Some(text.clone()),
        Some(Value::Array(parts)) => parts.iter().map(|part| part["text"].as_str()).collect(),
        _ => None,
    };
    Ok((
        role_of(message).unwrap_or("user").to_owned(),
        text.context("a message's content is not text")?,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_usual_form_gives_the_same_prompts() {
        let expected = ["one", "two"].map(|text| vec![("user".to_owned(), text.to_owned())]);
        for text in [
            "{\"prompt\": \"one\"}\r\n\r\n\u{feff}{\"id\": 2, \"Question\": \"two\"}",
            "[\n  \"one\",\n  {\"turns\": [\"two\", \"three\"]}\n]\n",
            r#"{"prompts": ["one", {"instruction": "two", "input": ""}]}"#,
            r#"{"messages": [{"role": "user", "content": [{"type": "text", "text": "one"}]}]}
               {"conversations": [{"from": "human", "value": "two"}, {"from": "gpt", "value": "x"}]}"#,
            "one\r\n\r\n  two  ",
            "---\none\n\n---\ntwo\n---\n",
        ] {
            assert_eq!(parse(text, false).unwrap(), expected, "{text}");
        }
        assert_eq!(parse("[1] is what?\n\"Why\", he said\n", false).unwrap().len(), 2);
        assert!(built_in().unwrap().iter().all(|workload| workload.prompts.len() == 8));
    }

    #[test]
    fn a_bad_entry_is_refused_with_its_line() {
        for (text, words) in [
            ("{\"prompt\": \"a\"}\n{\"prompt\": \"b}\n", "line 3"),
            (
                "{\"prompt\": \"a\"}\n\n{\"query\": \"b\"}\n",
                "line 3: an entry has none of the fields",
            ),
            ("{\"prompt\": 7}", "line 1: a prompt must be text"),
            ("{\"prompt\": \" \"}", "a prompt is empty"),
            (" \n", "no prompt"),
        ] {
            let message = format!("{:#}", parse(text, false).unwrap_err());
            assert!(message.contains(words), "{message}");
        }
    }
}
