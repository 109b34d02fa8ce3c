//! An answer as a strict client reads it, with a parser of events that is not ours.

use eventsource_stream::Eventsource;
use futures_util::{StreamExt, stream};
use serde_json::Value;

#[derive(Debug, Default)]
pub(crate) struct Answer {
    pub(crate) status: u16,
    pub(crate) raw: String,
    pub(crate) chunks: Vec<Value>,
    pub(crate) text: String,
    pub(crate) reasoning: String,
    /// Name and arguments, by index.
    pub(crate) calls: Vec<(String, String)>,
    pub(crate) finishes: Vec<String>,
    pub(crate) usages: Vec<Value>,
    pub(crate) errors: Vec<Value>,
    pub(crate) roles: usize,
    pub(crate) dones: usize,
}

impl Answer {
    pub(crate) async fn read(response: reqwest::Response) -> Self {
        Self::parse(response.status().as_u16(), response.text().await.unwrap()).await
    }

    pub(crate) async fn parse(status: u16, raw: String) -> Self {
        let mut answer = Self {
            status,
            raw: raw.clone(),
            ..Self::default()
        };
        if let Ok(whole) = serde_json::from_str(&raw) {
            answer.dones = 1;
            answer.add(whole, "message");
        }
        let mut events = stream::iter([Ok::<_, ()>(raw)]).eventsource();
        while let Some(event) = events.next().await {
            match event.unwrap().data.as_str() {
                "[DONE]" => answer.dones += 1,
                data => answer.add(serde_json::from_str(data).unwrap(), "delta"),
            }
        }
        answer
    }

    fn add(&mut self, chunk: Value, part: &str) {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let choice = &chunk["choices"][0];
        let delta = &choice[part];
        self.roles += usize::from(delta.get("role").is_some());
        self.text += &text(&delta["content"]);
        self.reasoning += &text(&delta["reasoning_content"]);
        for call in delta["tool_calls"].as_array().into_iter().flatten() {
            let index = if part == "delta" {
                call["index"].as_u64().unwrap() as usize
            } else {
                self.calls.len()
            };
            if index == self.calls.len() {
                self.calls.push(Default::default());
            }
            self.calls[index].0 += &text(&call["function"]["name"]);
            self.calls[index].1 += &text(&call["function"]["arguments"]);
        }
        self.finishes
            .extend(choice["finish_reason"].as_str().map(str::to_owned));
        self.usages.extend(chunk.get("usage").cloned());
        self.errors.extend(chunk.get("error").cloned());
        self.chunks.push(chunk);
    }

    /// Asserts that this is one whole answer, with nothing of our calls in it.
    #[track_caller]
    pub(crate) fn whole(self, finish: &str) -> Self {
        assert_eq!(
            (self.status, self.roles, self.dones, self.errors.len()),
            (200, 1, 1, 0),
            "{}",
            self.raw
        );
        assert_eq!(self.finishes, [finish], "{}", self.raw);
        assert!(
            self.chunks
                .iter()
                .all(|chunk| chunk["id"] == self.chunks[0]["id"] && chunk["choices"].is_array()),
            "{}",
            self.raw
        );
        assert!(
            self.calls
                .iter()
                .all(|(name, _)| !name.ends_with("_picture")),
            "{}",
            self.raw
        );
        self
    }

    pub(crate) fn links(&self) -> Vec<&str> {
        self.text
            .split("[Open picture](")
            .skip(1)
            .map(|rest| rest.split(')').next().unwrap())
            .collect()
    }

    /// The one picture's address.
    #[track_caller]
    pub(crate) fn link(&self) -> &str {
        assert_eq!(self.links().len(), 1, "{}", self.raw);
        self.links()[0]
    }

    /// Asserts that there is no picture, and that the user is told `why`.
    #[track_caller]
    pub(crate) fn failed(&self, why: &str) {
        assert!(
            self.links().is_empty()
                && self.text.contains("nothing was drawn")
                && self.text.contains(why),
            "{}",
            self.raw
        );
    }
}
