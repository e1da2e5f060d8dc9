//! How a model marks its reasoning and its calls.

use crate::Tokenizer;
use crate::markers::BREAK;

/// A string with a meaning. If the vocabulary has a token for it, only that token has the meaning.
#[derive(Clone, Debug)]
pub(super) struct Marker {
    pub(super) text: &'static str,
    pub(super) token: Option<u32>,
    /// As the parser sees it: a token has a noncharacter before its text.
    pub(super) scanned: String,
}

/// What sets reasoning apart.
#[derive(Clone, Debug)]
pub(super) enum Framing {
    /// The model does not reason.
    Plain,
    /// Qwen's `<think>` block, before the answer.
    Think { open: Marker, close: Marker },
    /// Glimmer's messages, each with a recipient: `self` for reasoning.
    Channels { start: Marker, message: Marker, end: Marker },
}

/// The strings around the parts of a call that is written in tags.
#[derive(Debug)]
pub(super) struct Tags {
    pub(super) name: &'static str,
    pub(super) key: &'static str,
    /// Ends a name or a key.
    pub(super) quote: &'static str,
    /// On both sides of a value.
    pub(super) padding: &'static str,
    pub(super) value_end: &'static str,
    pub(super) call_end: &'static str,
}

const QWEN_TAGS: Tags = Tags {
    name: "<function=",
    key: "<parameter=",
    quote: ">",
    padding: "\n",
    value_end: "</parameter>",
    call_end: "</function>",
};

const GLIMMER_TAGS: Tags = Tags {
    name: "<atem:invoke name=\"",
    key: "<atem:parameter name=\"",
    quote: "\">",
    padding: "",
    value_end: "</atem:parameter>",
    call_end: "</atem:invoke>",
};

#[derive(Clone, Debug)]
pub(super) struct Dialect {
    pub(super) framing: Framing,
    /// Around a call.
    pub(super) open: Marker,
    pub(super) close: Marker,
    /// None if a call is a JSON object, as Qwen3's is.
    pub(super) tags: Option<&'static Tags>,
    /// Whether the template writes tools and calls. If not, they go in the messages' text.
    pub(super) knows_tools: bool,
}

impl Dialect {
    pub(super) fn detect(template: &str, tokenizer: &Tokenizer) -> Dialect {
        let marker = |text| {
            let token = tokenizer.markers.id(text);
            Marker {
                text,
                token,
                scanned: token.map(|_| BREAK).into_iter().chain(text.chars()).collect(),
            }
        };
        let [start, message, end, think, thought] =
            ["<|start|>", "<|message|>", "<|eom|>", "<think>", "</think>"].map(marker);
        let framing = if [&start, &message, &end].iter().all(|marker| marker.token.is_some()) {
            Framing::Channels { start, message, end }
        } else if thought.token.is_some() || template.contains(thought.text) {
            Framing::Think { open: think, close: thought }
        } else {
            Framing::Plain
        };
        let (block, tags) = match template.contains("<atem:function_calls>") {
            true => (["<atem:function_calls>", "</atem:function_calls>"], Some(&GLIMMER_TAGS)),
            false => (["<tool_call>", "</tool_call>"], Some(&QWEN_TAGS)),
        };
        let ([open, close], knows_tools) = (block.map(marker), template.contains(block[0]));
        let tags = tags.filter(|tags| knows_tools && template.contains(tags.value_end));
        Dialect { framing, open, close, tags, knows_tools }
    }

    pub(super) fn framing_markers(&self) -> Vec<&Marker> {
        match &self.framing {
            Framing::Plain => Vec::new(),
            Framing::Think { open, close } => vec![open, close],
            Framing::Channels { start, message, end } => vec![start, message, end],
        }
    }
}
