//! Text to token ids and back.

use blockdraft_formats::{Checkpoint, Fields, FormatError};
use splintr::{AnyTokenizer, GgufVocab, SpecialMode};

use crate::markers::Markers;
use crate::{TextError, TextStream, o200k};

// Values of `tokenizer.ggml.token_type`.
pub(crate) const CONTROL: u32 = 3;
pub(crate) const USER_DEFINED: u32 = 4;
const PADDING: u32 = 5;

/// A model's tokenizer.
pub struct Tokenizer {
    file: String,
    inner: AnyTokenizer,
    pub(crate) markers: Markers,
    end_tokens: Vec<u32>,
    /// Control tokens that the decoder would print, in order. It skips those of a `tokenizer.json` itself.
    silent_tokens: Vec<u32>,
}

impl Tokenizer {
    /// Reads a GGUF's vocabulary, or the `tokenizer.json` beside safetensors.
    pub fn load(checkpoint: &Checkpoint) -> Result<Tokenizer, TextError> {
        let lacks =
            |missing| TextError::NoTokenizer { model: checkpoint.name().to_owned(), missing };
        let config = checkpoint.config()?;
        let (mut end_tokens, mut silent_tokens) = (Vec::new(), Vec::new());
        let (file, inner) = if checkpoint.is_gguf() {
            let keys = config.section("tokenizer.ggml");
            if !keys.has("tokens") {
                return Err(lacks("`tokenizer.ggml.tokens`"));
            }
            for key in ["eos_token_id", "eot_token_id"] {
                end_tokens.extend(keys.get::<u32>(key)?);
            }
            let vocab = gguf_vocab(&keys)?;
            let types = (0..).zip(vocab.token_type.iter().flatten());
            silent_tokens.extend(
                types.filter(|(_, kind)| [CONTROL, PADDING].contains(kind)).map(|(id, _)| id),
            );
            let inner = match o200k::describes(&vocab) {
                true => o200k::load(vocab),
                false => splintr::from_gguf_vocab(vocab).map_err(|error| error.to_string()),
            };
            (keys.file().to_owned(), inner)
        } else {
            let (file, json) =
                checkpoint.text_file("tokenizer.json")?.ok_or_else(|| lacks("tokenizer.json"))?;
            for settings in checkpoint
                .settings("generation_config.json")
                .iter()
                .chain([&config, &config.object("text_config")])
            {
                end_tokens.extend(settings.get::<Vec<u32>>("eos_token_id")?.unwrap_or_default());
            }
            (file, splintr::from_json_bytes(json.as_bytes()).map_err(|error| error.to_string()))
        };
        let inner = inner.map_err(|cause| TextError::Tokenizer { file: file.clone(), cause })?;
        if !checkpoint.is_gguf() {
            end_tokens.extend(
                special_token(checkpoint, "eos")?.and_then(|text| inner.special_token_id(text)),
            );
        }
        end_tokens.sort_unstable();
        end_tokens.dedup();
        Ok(Tokenizer {
            file,
            markers: Markers::new(inner.special_tokens()),
            inner,
            end_tokens,
            silent_tokens,
        })
    }

    /// The ids of `text`, with nothing added. Special tokens written in it are recognised.
    pub fn encode(&self, text: &str) -> Vec<u32> {
        self.inner.encode_raw(text)
    }

    /// The same, with whatever the model expects around a document, such as a start token.
    pub fn encode_document(&self, text: &str) -> Vec<u32> {
        self.inner.encode(text)
    }

    /// The same as `encode`, except that no special token is recognised.
    pub(crate) fn encode_ordinary(&self, text: &str) -> Vec<u32> {
        // This mode refuses nothing, but it comes with the tokens around a document.
        let ids = self.inner.encode_with(text, &SpecialMode::Ordinary).unwrap_or_default();
        let around = self.inner.policy().apply_single(vec![u32::MAX]);
        let before = around.iter().position(|&id| id == u32::MAX).unwrap_or(0);
        ids[before..ids.len() + 1 + before - around.len()].to_vec()
    }

    /// The bytes that a token adds to a reply's text: none for a control token, or an unknown one.
    pub fn token_bytes(&self, token: u32) -> Vec<u8> {
        let is_silent = self.silent_tokens.binary_search(&token).is_ok();
        if is_silent {
            Vec::new()
        } else {
            self.inner.decode_token_bytes(token).unwrap_or_default()
        }
    }

    /// The tokens that end a reply.
    pub fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }

    /// A decoder that takes a token at a time and ends at any of `stops`.
    pub fn stream(&self, stops: &[String]) -> Result<TextStream, TextError> {
        let decoder = self.inner.streaming_decoder();
        let decoder = decoder.map_err(|error| TextError::Tokenizer {
            file: self.file.clone(),
            cause: error.to_string(),
        })?;
        Ok(TextStream::new(decoder, self.silent_tokens.clone(), stops))
    }
}

fn gguf_vocab(keys: &Fields<'_>) -> Result<GgufVocab, FormatError> {
    let owned = |strings: Vec<&str>| strings.into_iter().map(str::to_owned).collect();
    Ok(GgufVocab {
        model: keys.require::<&str>("model")?.to_owned(),
        pre: keys.get("pre")?.map(str::to_owned),
        tokens: owned(keys.require("tokens")?),
        merges: keys.get("merges")?.map(owned),
        scores: keys.get("scores")?,
        token_type: keys.get("token_type")?,
        add_space_prefix: keys.get("add_space_prefix")?,
        remove_extra_whitespaces: keys.get("remove_extra_whitespaces")?,
        add_bos_token: keys.get("add_bos_token")?,
        add_eos_token: keys.get("add_eos_token")?,
        bos_token_id: keys.get("bos_token_id")?,
        eos_token_id: keys.get("eos_token_id")?,
        unknown_token_id: keys.get("unknown_token_id")?,
        padding_token_id: keys.get("padding_token_id")?,
        ..GgufVocab::default()
    })
}

/// The text of the `bos` or `eos` token.
pub(crate) fn special_token<'a>(
    checkpoint: &'a Checkpoint,
    role: &str,
) -> Result<Option<&'a str>, FormatError> {
    if checkpoint.is_gguf() {
        let keys = checkpoint.config()?.section("tokenizer.ggml");
        let (id, tokens) = (
            keys.get::<usize>(&format!("{role}_token_id"))?,
            keys.get::<&serde_json::Value>("tokens")?,
        );
        return Ok(id.zip(tokens).and_then(|(id, tokens)| tokens[id].as_str()));
    }
    let key = format!("{role}_token");
    let files =
        ["tokenizer_config.json", "special_tokens_map.json"].map(|name| checkpoint.settings(name));
    let Some(settings) = files.into_iter().flatten().find(|settings| settings.has(&key)) else {
        return Ok(None);
    };
    // Older files wrap the text in an object.
    settings.object(&key).get("content")?.map_or_else(|| settings.get(&key), |text| Ok(Some(text)))
}
