//! Reads an answer of the Responses API as the strictest SDK would.

use serde_json::{Value, json};

pub(crate) struct Response {
    /// The final object.
    pub(crate) object: Value,
    pub(crate) raw: String,
}

/// Adds a delta to the text that it belongs to.
fn extend(text: &mut Value, event: &Value) {
    *text = format!(
        "{}{}",
        text.as_str().expect("its part was added"),
        event["delta"].as_str().unwrap()
    )
    .into();
}

/// What must be the same of an item as it was streamed and as it is done.
fn substance(item: &Value) -> Value {
    let texts = |list: &str| {
        item[list]
            .as_array()
            .into_iter()
            .flatten()
            .map(|part| part["text"].clone())
            .collect::<Value>()
    };
    json!([
        item["type"],
        item["id"],
        item["arguments"],
        texts("content"),
        texts("summary")
    ])
}

/// Builds the output from a stream's events, and returns the final object once it has been found to be the same.
fn assemble(events: &[Value]) -> Value {
    let mut items: Vec<Value> = Vec::new();
    let mut done = Vec::new();
    for (number, event) in events.iter().enumerate() {
        let kind = event["type"]
            .as_str()
            .unwrap()
            .trim_start_matches("response.");
        assert_eq!(event["sequence_number"], number, "{event}");
        assert_eq!(kind == "created", number == 0, "{event}");
        let Some(index) = event["output_index"].as_u64().map(|index| index as usize) else {
            assert_eq!(
                event["response"]["id"], events[0]["response"]["id"],
                "{event}"
            );
            continue;
        };
        assert!(!done.contains(&index), "{event} comes after its item's end");
        if kind == "output_item.added" {
            assert!(
                index == items.len() && event["item"]["id"].is_string(),
                "{event}"
            );
            items.push(event["item"].clone());
        }
        let item = &mut items[index];
        assert!(
            event.get("item_id").is_none_or(|id| *id == item["id"]),
            "{event}"
        );
        let part = |name: &str| event[name].as_u64().unwrap() as usize;
        match kind {
            "content_part.added" => item["content"]
                .as_array_mut()
                .unwrap()
                .push(event["part"].clone()),
            "reasoning_summary_part.added" => item["summary"]
                .as_array_mut()
                .unwrap()
                .push(event["part"].clone()),
            "output_text.delta" | "reasoning_text.delta" => {
                extend(&mut item["content"][part("content_index")]["text"], event)
            }
            "reasoning_summary_text.delta" => {
                extend(&mut item["summary"][part("summary_index")]["text"], event)
            }
            "function_call_arguments.delta" => extend(&mut item["arguments"], event),
            "output_item.done" => {
                assert_eq!(substance(&event["item"]), substance(item));
                *item = event["item"].clone();
                done.push(index);
            }
            _ => {}
        }
    }
    let object = events.last().unwrap()["response"].clone();
    assert_eq!(
        (&object["output"], done.len()),
        (&json!(items), items.len())
    );
    assert!(
        events[0]["response"]["created_at"].is_number()
            && events[0]["response"]["model"].is_string()
    );
    object
}

impl Response {
    pub(crate) async fn to(request: reqwest::RequestBuilder) -> Self {
        let response = request.send().await.unwrap();
        let status = response.status();
        let raw = response.text().await.unwrap();
        assert_eq!(status, 200, "{raw}");
        Self::parse(raw)
    }

    pub(crate) fn parse(raw: String) -> Self {
        let object = serde_json::from_str(&raw).unwrap_or_else(|_| {
            let data = raw.lines().filter_map(|line| line.strip_prefix("data: "));
            assemble(
                &data
                    .map(|data| serde_json::from_str(data).unwrap())
                    .collect::<Vec<_>>(),
            )
        });
        Self { object, raw }
    }

    pub(crate) fn output(&self) -> &[Value] {
        self.object["output"].as_array().unwrap()
    }

    pub(crate) fn items(&self, kind: &str) -> Vec<&Value> {
        self.output()
            .iter()
            .filter(|item| item["type"] == kind)
            .collect()
    }

    /// All the text, joined as SDKs join it.
    pub(crate) fn text(&self) -> String {
        let parts = self
            .items("message")
            .into_iter()
            .flat_map(|item| item["content"].as_array().unwrap());
        parts.map(|part| part["text"].as_str().unwrap()).collect()
    }

    /// The address of the first picture.
    pub(crate) fn link(&self) -> &str {
        self.object["drawthru"]["pictures"][0]["url"]
            .as_str()
            .unwrap_or_else(|| panic!("no picture in {}", self.raw))
    }
}
