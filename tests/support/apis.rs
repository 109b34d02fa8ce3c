//! What the stand-in model says through the Responses API, in OpenAI's framing, and through Ollama's API.

use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};

use super::upstream::{Reply, Request, Step};

fn next_number() -> usize {
    static COUNT: AtomicUsize = AtomicUsize::new(1);
    COUNT.fetch_add(1, Ordering::Relaxed)
}

/// The events about one item, without their numbers.
fn item_events(index: usize, item: &Value) -> Vec<Value> {
    let about = |kind: &str, mut event: Value| {
        event["type"] = format!("response.{kind}").into();
        event["output_index"] = index.into();
        if event.get("item").is_none() {
            event["item_id"] = item["id"].clone();
        }
        event
    };
    let mut begun = item.clone();
    let mut middle = Vec::new();
    if let Some(text) = item["content"][0]["text"].as_str() {
        let part = &item["content"][0];
        let kind = part["type"].as_str().unwrap();
        begun["content"] = json!([]);
        middle.push(about(
            "content_part.added",
            json!({"content_index": 0, "part": {"type": kind, "text": ""}}),
        ));
        for word in text.split_inclusive(' ') {
            middle.push(about(
                &format!("{kind}.delta"),
                json!({"content_index": 0, "delta": word}),
            ));
        }
        middle.push(about(
            &format!("{kind}.done"),
            json!({"content_index": 0, "text": text}),
        ));
        middle.push(about(
            "content_part.done",
            json!({"content_index": 0, "part": part}),
        ));
    } else if let Some(arguments) = item.get("arguments") {
        begun["arguments"] = "".into();
        middle.push(about(
            "function_call_arguments.delta",
            json!({"delta": arguments}),
        ));
        middle.push(about(
            "function_call_arguments.done",
            json!({"arguments": arguments}),
        ));
    }
    let added = about("output_item.added", json!({"item": begun}));
    [
        vec![added],
        middle,
        vec![about("output_item.done", json!({"item": item}))],
    ]
    .concat()
}

pub fn message(text: &str) -> Value {
    let content = json!([{"type": "output_text", "text": text, "annotations": []}]);
    json!({"type": "message", "id": format!("msg_{}", next_number()), "role": "assistant", "status": "completed", "content": content})
}

pub fn reasoning(text: &str) -> Value {
    json!({"type": "reasoning", "id": format!("rs_{}", next_number()), "summary": [], "content": [{"type": "reasoning_text", "text": text}]})
}

pub fn function_call(name: &str, arguments: &Value) -> Value {
    let number = next_number();
    json!({"type": "function_call", "id": format!("fc_{number}"), "call_id": format!("call_{number}"), "name": name, "arguments": arguments.to_string()})
}

/// Each round uses 10 + 5 tokens.
pub fn response_object(output: &[Value]) -> Value {
    let usage = json!({"input_tokens": 10, "output_tokens": 5, "total_tokens": 15});
    let id = format!("resp_{}", next_number());
    json!({"id": id, "object": "response", "created_at": 1, "model": "m", "status": "completed", "error": null, "output": output, "usage": usage})
}

/// The frames of a stream with this output.
pub fn response_frames(output: &[Value]) -> Vec<String> {
    let response = response_object(output);
    let mut begun = response.clone();
    begun["status"] = "in_progress".into();
    begun["output"] = json!([]);
    let mut events = vec![json!({"type": "response.created", "response": begun})];
    events.extend(
        output
            .iter()
            .enumerate()
            .flat_map(|(index, item)| item_events(index, item)),
    );
    events.push(json!({"type": "response.completed", "response": response}));
    let frame = |(number, mut event): (usize, Value)| {
        event["sequence_number"] = number.into();
        format!(
            "event: {}\ndata: {event}\n\n",
            event["type"].as_str().unwrap()
        )
    };
    events.into_iter().enumerate().map(frame).collect()
}

/// A response with this output, streamed or not as the request asks.
pub fn responds(request: &Request, output: &[Value]) -> Reply {
    if request.json["stream"] == true {
        Reply::events(
            response_frames(output)
                .into_iter()
                .map(|frame| Step::Send(frame.into()))
                .collect(),
        )
    } else {
        Reply::json(200, response_object(output))
    }
}

pub fn response(request: &Request, text: &str, calls: &[(&str, Value)]) -> Reply {
    let words = Some(text).filter(|text| !text.is_empty()).map(message);
    let calls = calls
        .iter()
        .map(|(name, arguments)| function_call(name, arguments));
    responds(request, &words.into_iter().chain(calls).collect::<Vec<_>>())
}

pub fn line(message: Value) -> String {
    format!(
        "{}\n",
        json!({"model": "m", "created_at": "2027-01-01T00:00:00Z", "message": message, "done": false})
    )
}

/// Each round uses 10 + 5 tokens.
pub fn last_line(message: Value) -> String {
    let line = json!({"model": "m", "message": message, "done": true, "done_reason": "stop", "prompt_eval_count": 10, "eval_count": 5});
    format!("{line}\n")
}

pub fn lines(body: impl IntoIterator<Item = String>) -> Reply {
    Reply {
        headers: vec![("content-type", "application/x-ndjson")],
        ..Reply::events(
            body.into_iter()
                .map(|line| Step::Send(line.into()))
                .collect(),
        )
    }
}

pub fn ollama_chat(request: &Request, text: &str, calls: &[(&str, Value)]) -> Reply {
    let call = |(index, (name, arguments)): (usize, &(&str, Value))| json!({"id": format!("call_{index}"), "function": {"index": index, "name": name, "arguments": arguments}});
    let saying = |text: &str| json!({"role": "assistant", "content": text});
    let with_calls = |text: &str| {
        let mut message = saying(text);
        if !calls.is_empty() {
            message["tool_calls"] = calls.iter().enumerate().map(call).collect();
        }
        message
    };
    if request.json["stream"] == false {
        return Reply::json(200, last_line(with_calls(text)));
    }
    let words = text.split_inclusive(' ').map(|word| line(saying(word)));
    lines(words.chain([line(with_calls("")), last_line(saying(""))]))
}
