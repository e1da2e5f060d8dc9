//! Tokenizers against Hugging Face's, streams, and templates.

use std::fs;

use blockdraft_formats::Checkpoint;
use blockdraft_testkit::{assert_refused, copy_of, edit_json, fixture};
use blockdraft_text::{ChatTemplate, Message, TextError, Tokenizer};

const PIECES: &[&str] = &[
    "the",
    " the",
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "'s",
    "don't",
    "1",
    "2024",
    "3.14",
    "é",
    "e\u{301}",
    "日本語",
    "🦀",
    "👩‍👩‍👧",
    "<|im_end|>",
    "<|im_",
    "def f(x):",
    "...",
    "A",
    "\u{a0}",
    "\0",
    "ß",
    "٣",
];

fn checkpoints() -> [Checkpoint; 2] {
    ["llama", "llama/model.gguf"].map(|name| Checkpoint::open(fixture(name)).unwrap())
}

fn random_text(rng: &mut fastrand::Rng, most: usize) -> String {
    (0..rng.usize(..=most)).map(|_| PIECES[rng.usize(..PIECES.len())]).collect()
}

fn streamed(tokenizer: &Tokenizer, tokens: &[u32], stops: &[String]) -> String {
    let mut stream = tokenizer.stream(stops).unwrap();
    tokens.iter().map(|&token| stream.push(token)).collect::<String>() + &stream.finish()
}

#[test]
fn both_formats_encode_and_decode_as_hugging_face_does() {
    let oracle = tokenizers::Tokenizer::from_file(fixture("llama/tokenizer.json")).unwrap();
    let mut rng = fastrand::Rng::with_seed(4);
    for checkpoint in checkpoints() {
        let tokenizer = Tokenizer::load(&checkpoint).unwrap();
        assert_eq!(tokenizer.end_tokens(), [510]);
        for _ in 0..400 {
            let text = random_text(&mut rng, 12);
            assert_eq!(
                tokenizer.encode(&text),
                oracle.encode(&*text, false).unwrap().get_ids(),
                "{text:?}"
            );
            // Random ids make broken UTF-8, and some lie past the vocabulary.
            let tokens: Vec<u32> = (0..12).map(|_| rng.u32(..520)).collect();
            assert_eq!(
                streamed(&tokenizer, &tokens, &[]),
                oracle.decode(&tokens, true).unwrap(),
                "{tokens:?}"
            );
        }
    }
}

#[test]
fn a_stream_ends_just_before_its_stop_string() {
    let tokenizer = Tokenizer::load(&checkpoints()[0]).unwrap();
    let mut rng = fastrand::Rng::with_seed(5);
    for _ in 0..1000 {
        let (tokens, stop) =
            (tokenizer.encode(&random_text(&mut rng, 30)), random_text(&mut rng, 2));
        let whole = streamed(&tokenizer, &tokens, &[]);
        let end = whole.find(&stop).filter(|_| !stop.is_empty()).unwrap_or(whole.len());
        assert_eq!(
            streamed(&tokenizer, &tokens, std::slice::from_ref(&stop)),
            whole[..end],
            "{stop:?} in {whole:?}"
        );
    }
}

#[test]
fn both_formats_hold_the_same_template() {
    for checkpoint in checkpoints() {
        let prompt = ChatTemplate::load(&checkpoint)
            .unwrap()
            .unwrap()
            .render(&[Message::new("user", "<Hi>")]);
        assert_eq!(prompt.unwrap(), "<|im_start|>user\n<Hi><|im_end|>\n<|im_start|>assistant\n");
    }
}

fn render(source: &str) -> Result<String, TextError> {
    let folder = copy_of("llama");
    fs::write(folder.path().join("chat_template.jinja"), source).unwrap();
    ChatTemplate::load(&Checkpoint::open(folder.path())?)?
        .unwrap()
        .render(&[Message::new("user", " <é> ")])
}

#[test]
fn templates_behave_as_in_python() {
    assert_eq!(
        render("{{ messages | tojson }}").unwrap(),
        r#"[{"role": "user", "content": " <é> "}]"#
    );
    assert_eq!(
        render("{{ ['é'] | tojson(indent=1, ensure_ascii=true) }}").unwrap(),
        "[\n \"\\u00e9\"\n]"
    );
    assert_eq!(
        render("  {% if true %}\n{{ messages[0].content.strip() + eos_token }}{% endif %}")
            .unwrap(),
        "<é><|im_end|>"
    );
    assert_eq!(render("{{ strftime_now('%Y') | length }}").unwrap(), "4");
}

#[test]
fn broken_templates_and_tokenizers_are_named() {
    assert_refused(
        render("{{ raise_exception('no system turn') }}"),
        &["chat_template.jinja", "no system turn"],
    );
    assert_refused(render("{% if %}"), &["chat_template.jinja", "syntax"]);
    assert_refused(
        render("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"),
        &["fuel"],
    );
    let folder = copy_of("llama");
    let load = || Tokenizer::load(&Checkpoint::open(folder.path()).unwrap());
    edit_json(&folder.path().join("tokenizer.json"), |json| json["model"] = 3.into());
    assert_refused(load(), &["tokenizer.json"]);
    fs::remove_file(folder.path().join("tokenizer.json")).unwrap();
    assert_refused(load(), &["has no tokenizer"]);
}

#[test]
fn glimmers_gguf_encodes_and_decodes_as_hugging_face_does() {
    let oracle = tokenizers::Tokenizer::from_file(fixture("glimmer/tokenizer.json")).unwrap();
    let checkpoint = Checkpoint::open(fixture("glimmer/model.gguf")).unwrap();
    let (tokenizer, mut rng) = (Tokenizer::load(&checkpoint).unwrap(), fastrand::Rng::with_seed(5));
    for _ in 0..400 {
        let [before, after] = [(); 2].map(|()| random_text(&mut rng, 8));
        let text = format!("{before}<|patch|>{after}theThe");
        let ids = tokenizer.encode_document(&text);
        assert_eq!(ids, oracle.encode(text.as_str(), true).unwrap().get_ids(), "{text:?}");
        assert_eq!(tokenizer.encode(&text), ids[1..], "{text:?}");
        assert_eq!(streamed(&tokenizer, &ids, &[]), format!("{before}{after}theThe"));
    }
}
