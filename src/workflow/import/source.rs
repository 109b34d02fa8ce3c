//! Gets the graph out of the file.

use bytes::Bytes;
use img_parts::png::Png;
use serde_json::Value;

use super::{Error, Proposal};
use crate::{
    files,
    workflow::{self, Graph, MAX_BYTES, Param},
};

const SILLYTAVERN: [(&str, Param); 11] = [
    ("%prompt%", Param::Prompt),
    ("%negative_prompt%", Param::Negative),
    ("%width%", Param::Width),
    ("%height%", Param::Height),
    ("%steps%", Param::Steps),
    ("%scale%", Param::Cfg),
    ("%sampler%", Param::Sampler),
    ("%scheduler%", Param::Scheduler),
    ("%denoise%", Param::Denoise),
    ("%seed%", Param::Seed),
    ("%model%", Param::Model),
];

/// The JSON in a file or in a picture that ComfyUI saved.
pub fn read(file: &[u8]) -> Result<Value, Error> {
    let embedded;
    let bytes = if image::guess_format(file).is_ok() {
        embedded = Png::from_bytes(Bytes::copy_from_slice(file)).map_err(|_| Error::NoGraph)?;
        let text = |key: &[u8]| {
            embedded
                .chunks_by_type(*b"tEXt")
                .find_map(|chunk| chunk.contents().strip_prefix(key))
        };
        text(b"prompt\0")
            .or_else(|| text(b"workflow\0"))
            .ok_or(Error::NoGraph)?
    } else {
        file
    };
    if bytes.len() > MAX_BYTES {
        return Err(Error::TooLarge);
    }
    Ok(serde_json::from_str(&without_nan(files::text(bytes)?)).map_err(workflow::Error::from)?)
}

pub(super) fn api_graph(file: &Value) -> Result<Graph, Error> {
    let mut graph = Graph::new(file.clone())?;
    for node in graph.0.values_mut().filter_map(Value::as_object_mut) {
        node.shift_remove("is_changed");
    }
    Ok(graph)
}

/// Python writes `NaN` and `Infinity`, which are not JSON. They become null.
pub fn without_nan(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    let mut rest = text;
    let mut in_string = false;
    let mut escaped = false;
    while let Some(next) = rest.chars().next() {
        if !in_string
            && let Some(after) = ["NaN", "Infinity", "-Infinity"]
                .iter()
                .find_map(|word| rest.strip_prefix(word))
        {
            out.push_str("null");
            rest = after;
            continue;
        }
        in_string ^= next == '"' && !escaped;
        escaped = in_string && next == '\\' && !escaped;
        out.push(next);
        rest = rest.split_at(next.len_utf8()).1;
    }
    out
}

/// The name in the first `%name%`.
fn variable(text: &str) -> Option<&str> {
    let (_, closed) = text.rsplit_once('%')?.0.split_once('%')?;
    closed.split('%').find(|name| {
        name.starts_with(char::is_alphabetic)
            && name.chars().all(|c| c.is_alphanumeric() || c == '_')
    })
}

impl Proposal {
    pub(super) fn translate_sillytavern(&mut self) -> Result<(), Error> {
        if !self.graph.inputs().any(|input| {
            input
                .value
                .as_str()
                .is_some_and(|text| text.contains("%prompt%"))
        }) {
            return Ok(());
        }
        for value in self.graph.values_mut() {
            *value = match value.as_str() {
                Some("%clip_skip%") => (-1).into(),
                Some(text) => SILLYTAVERN
                    .iter()
                    .fold(text.to_owned(), |text, (name, param)| {
                        text.replace(name, &param.placeholder())
                    })
                    .into(),
                None => continue,
            };
        }
        let mut texts = self
            .graph
            .inputs()
            .filter(|input| input.name != "filename_prefix");
        if let Some((node, name)) =
            texts.find_map(|input| Some((input.node, variable(input.value.as_str()?)?)))
        {
            return Err(Error::Unfillable {
                node: node.into(),
                name: format!("%{name}%"),
            });
        }
        self.warnings
            .push("SillyTavern keeps the size, steps and model in its own settings; put yours under [defaults]".into());
        Ok(())
    }
}
