//! What the stand-in model says, in llama.cpp's framing.

use std::time::Duration;

use serde_json::{Value, json};

use super::upstream::{Reply, Request, Step};

pub fn event(delta: Value, finish: Option<&str>) -> String {
    let choices = json!([{"index": 0, "delta": delta, "finish_reason": finish}]);
    format!(
        "data: {}\n\n",
        json!({"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": choices})
    )
}

/// A whole stream of these deltas.
pub fn stream(deltas: impl IntoIterator<Item = Value>, finish: &str) -> String {
    let events = [json!({"role": "assistant", "content": null})]
        .into_iter()
        .chain(deltas)
        .map(|delta| event(delta, None));
    events
        .chain([event(json!({}), Some(finish)), "data: [DONE]\n\n".into()])
        .collect()
}

/// Text and calls, streamed or not as the request asks. Each round uses 10 + 5 tokens.
pub fn says(request: &Request, text: &str, calls: &[(&str, Value)]) -> Reply {
    match request.target.as_str() {
        "/v1/responses" => return super::apis::response(request, text, calls),
        "/api/chat" => return super::apis::ollama_chat(request, text, calls),
        _ => {}
    }
    let finish = if calls.is_empty() {
        "stop"
    } else {
        "tool_calls"
    };
    let usage = json!({"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15});
    let call = |index, name, arguments: &str| json!({"index": index, "id": format!("call_{index}"), "type": "function", "function": {"name": name, "arguments": arguments}});
    if request.json["stream"] != true {
        let mut message = json!({"role": "assistant", "content": text});
        if !calls.is_empty() {
            message["tool_calls"] = calls
                .iter()
                .enumerate()
                .map(|(index, (name, arguments))| call(index, name, &arguments.to_string()))
                .collect();
        }
        let choices = json!([{"index": 0, "message": message, "finish_reason": finish}]);
        return Reply::json(
            200,
            json!({"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": "m", "choices": choices, "usage": usage}),
        );
    }
    let words = text
        .split_inclusive(' ')
        .map(|word| json!({"content": word}));
    let fragments = calls
        .iter()
        .enumerate()
        .flat_map(|(index, (name, arguments))| {
            [
                call(index, name, ""),
                json!({"index": index, "function": {"arguments": arguments.to_string()}}),
            ]
            .map(|part| json!({"tool_calls": [part]}))
        });
    let mut body = stream(words.chain(fragments), finish);
    if request.json["stream_options"]["include_usage"] == true {
        body = body.replace(
            "data: [DONE]",
            &format!(
                "data: {}\n\ndata: [DONE]",
                json!({"id": "chatcmpl-1", "choices": [], "usage": usage})
            ),
        );
    }
    Reply::events(
        body.split_inclusive("\n\n")
            .map(|event| Step::Send(event.to_owned().into()))
            .collect(),
    )
}

/// A model that draws when the user's words begin with "draw", edits when they begin with "edit", and else chats.
pub fn obliging(request: &Request) -> Reply {
    let (role, text) = request.last();
    let asks = |word, tool| {
        role == "user" && text.to_lowercase().starts_with(word) && request.offers(tool)
    };
    let subject = json!({"prompt": text.split_once(' ').map_or("", |(_, rest)| rest)});
    if asks("draw", "draw_picture") {
        says(request, "", &[("draw_picture", subject)])
    } else if asks("edit", "edit_picture") {
        says(request, "", &[("edit_picture", subject)])
    } else if role == "tool" {
        says(
            request,
            if text.starts_with("Done") {
                "Here you are."
            } else {
                "That did not work."
            },
            &[],
        )
    } else {
        says(
            request,
            "I am a stand-in for a model. Say: draw a fox.",
            &[],
        )
    }
}

/// A model that draws `count` pictures, one in each round, and says after each whether it was drawn.
pub fn one_by_one(request: &Request, count: usize) -> Reply {
    let newest_first = request.messages().iter().rev();
    let this_answer = newest_first.take_while(|message| message["role"] != "user");
    let done = this_answer
        .filter(|message| message["role"] == "tool")
        .count();
    let text = match request.last() {
        ("tool", result) if result.starts_with("Done") => format!("Drew {done}."),
        ("tool", _) => format!("Missed {done}."),
        _ => String::new(),
    };
    let next = [(
        "draw_picture",
        json!({"prompt": format!("number {}", done + 1)}),
    )];
    says(request, &text, if done < count { &next } else { &[] })
}

impl Reply {
    /// With a pause before each piece.
    pub fn paced(self, pause: Duration) -> Self {
        Self {
            steps: self
                .steps
                .into_iter()
                .flat_map(|step| [Step::Pause(pause), step])
                .collect(),
            ..self
        }
    }
}
