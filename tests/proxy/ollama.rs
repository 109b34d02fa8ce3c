//! Drawing through Ollama's `/api/chat`.

use std::time::Duration;

use crate::{
    gpu::{shared, unloads},
    prelude::*,
    support::apis::{last_line, line, lines},
};

const PATH: &str = "/api/chat";

/// An answer, read as Ollama's own clients read it: every line is JSON, and only the last is done.
struct Chat {
    text: String,
    thinking: String,
    calls: Vec<Value>,
    last: Value,
}

impl Chat {
    fn parse(raw: &str) -> Self {
        let lines: Vec<Value> = raw
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect();
        let (last, earlier) = lines.split_last().unwrap();
        assert!(
            earlier.iter().all(|line| line["done"] == false) && last["done"] == true,
            "{raw}"
        );
        let all = |name: &str| {
            lines
                .iter()
                .filter_map(|line| line["message"][name].as_str())
                .collect()
        };
        let calls = lines
            .iter()
            .filter_map(|line| line["message"]["tool_calls"].as_array());
        Self {
            text: all("content"),
            thinking: all("thinking"),
            calls: calls.flatten().cloned().collect(),
            last: last.clone(),
        }
    }

    fn link(&self) -> &str {
        self.last["drawthru"]["pictures"][0]["url"]
            .as_str()
            .unwrap_or_else(|| panic!("no picture in {}", self.text))
    }
}

async fn send(rig: &Rig, body: &Value) -> Chat {
    Chat::parse(
        &rig.post(PATH, body)
            .send()
            .await
            .unwrap()
            .text()
            .await
            .unwrap(),
    )
}

fn asking(messages: &[Value]) -> Value {
    json!({"model": "seeing", "messages": messages})
}

fn bare(png: &[u8]) -> String {
    data_url(png).split_once(',').unwrap().1.to_owned()
}

#[tokio::test]
async fn a_picture_is_drawn_seen_and_edited() {
    let rig = Rig::prepare("").with_editing().run().await;
    for framing in [json!({}), json!({"stream": false})] {
        rig.upstream.script(obliging);
        let first = send(&rig, &and(asking(&[user("draw a fox")]), framing.clone())).await;
        let link = first.link();
        assert_eq!(
            first.text,
            format!("![a fox]({link})\n\n[Open picture]({link})\n\nHere you are.")
        );
        assert!(first.calls.is_empty());
        assert_eq!(
            (&first.last["prompt_eval_count"], &first.last["eval_count"]),
            (&json!(10), &json!(10))
        );
        let round = rig.upstream.last();
        assert_eq!(
            round.messages()[1]["tool_calls"][0]["function"]["arguments"],
            json!({"prompt": "a fox"})
        );
        assert_eq!(round.messages()[2]["tool_name"], "draw_picture");

        rig.will_call(&[("edit_picture", json!({"prompt": "a blue fox"}))]);
        let answer = and(assistant(&first.text), json!({"thinking": first.thinking}));
        let edited = send(
            &rig,
            &and(
                asking(&[user("draw a fox"), answer, user("edit it blue")]),
                framing,
            ),
        )
        .await;
        assert_eq!(
            rig.record(edited.link())["sources"][0],
            link.rsplit('/').next().unwrap()
        );
        let sent = rig.upstream.take().remove(0);
        assert_eq!(sent.messages()[..3], *round.messages());
        assert_eq!(
            sent.messages()[3]["thinking"].as_str().unwrap_or_default(),
            ""
        );
        assert_eq!(
            decode(sent.messages()[4]["images"][0].as_str().unwrap()).width(),
            64
        );
        assert!(!sent.text().contains("data:image"));
    }
}

#[tokio::test]
async fn recorded_streams_keep_their_bytes_or_give_a_picture() {
    const TEXT: &str = include_str!("../fixtures/recorded/ollama_chat_text.ndjson");
    const CALL: &str = include_str!("../fixtures/recorded/ollama_chat_call.ndjson");
    let rig = Rig::start("").await;
    rig.upstream.script(|request| {
        lines([if request.last().1 == "Draw." {
            CALL
        } else {
            TEXT
        }
        .to_owned()])
    });
    for path in [PATH, "/drawthru/link/api/chat", "/drawthru/off/api/chat"] {
        let answer = rig.post(path, &asking(&[user("Hi")])).send().await.unwrap();
        assert_eq!(answer.text().await.unwrap(), TEXT);
        let sent = rig.upstream.last();
        assert_eq!(
            (sent.target.as_str(), sent.offers("draw_picture")),
            (PATH, !path.contains("off"))
        );
    }
    let drawn = send(&rig, &asking(&[user("Draw.")])).await;
    assert!(
        drawn
            .text
            .ends_with(&format!("({})\n\nHello! How", drawn.link()))
    );
    assert_eq!(
        (&drawn.last["done_reason"], &drawn.last["eval_count"]),
        (&json!("length"), &json!(40))
    );
}

#[tokio::test]
async fn an_attached_image_is_edited_though_the_model_is_blind() {
    let rig = Rig::prepare("").with_editing().run().await;
    rig.upstream.setup().kind = Kind::Ollama;
    let photo = and(
        user("edit it blue"),
        json!({"images": [bare(&paint(96, 96, "a"))]}),
    );
    let chat = send(&rig, &json!({"model": "blind", "messages": [photo]})).await;
    assert!(chat.text.contains("📎") && chat.text.contains(chat.link()));
    assert_eq!(rig.take_uploads().len(), 1);
    let sent = rig.upstream.take().remove(0);
    assert_eq!(sent.messages()[0]["images"], json!([]));
    assert!(sent.last().1.starts_with("edit it blue\n\n["));
}

#[tokio::test]
async fn thinking_goes_back_with_its_call_and_the_clients_calls_are_numbered_from_zero() {
    let rig = Rig::start("").await;
    rig.upstream.first_round(|_| {
        let call = |index, name| json!({"function": {"index": index, "name": name, "arguments": {"prompt": "a fox"}}});
        let calls = json!({"role": "assistant", "content": "", "tool_calls": [call(0, "draw_picture"), call(1, "search")]});
        lines([line(json!({"role": "assistant", "content": "", "thinking": "A fox, then."})), last_line(calls)])
    });
    let chat = send(&rig, &and(asking(&[user("go")]), their_tools(&["search"]))).await;
    assert_eq!(
        chat.calls,
        [json!({"function": {"index": 0, "name": "search", "arguments": {"prompt": "a fox"}}})]
    );
    assert!(chat.thinking.starts_with("A fox, then."));
    send(
        &rig,
        &asking(&[
            user("go"),
            assistant(&chat.text),
            json!({"role": "tool", "content": "found"}),
        ]),
    )
    .await;
    assert_eq!(
        rig.upstream.last().messages()[1]["thinking"],
        "A fox, then."
    );
}

#[tokio::test]
async fn a_format_leaves_no_room_and_think_false_means_no_progress() {
    let rig = Rig::start("").await;
    let structured = and(asking(&[user("draw a fox")]), json!({"format": "json"}));
    send(&rig, &structured).await;
    assert_eq!(rig.upstream.last().json, structured);
    for think in [true, false] {
        let chat = send(
            &rig,
            &and(
                asking(&[user("/draw a fox")]),
                json!({"think": think, "format": ""}),
            ),
        )
        .await;
        assert!(chat.text.contains(chat.link()));
        assert_eq!(chat.thinking.is_empty(), !think);
    }
}

#[tokio::test]
async fn a_silence_is_filled_without_an_empty_line() {
    let rig = Rig::start("draw.progress = false").await;
    let job = rig.comfy.slow_job();
    let mut answer = rig
        .post(PATH, &asking(&[user("/draw a fox")]))
        .send()
        .await
        .unwrap();
    assert_eq!(answer.headers()["content-type"], "application/x-ndjson");
    let filler = read_until(&mut answer, " ").await;
    job.cancel();
    let chat = Chat::parse(&(filler + &answer.text().await.unwrap()));
    assert!(chat.text.contains(chat.link()));
}

#[tokio::test]
async fn the_warm_up_keeps_the_options_and_is_left_out_for_a_model_that_is_not_to_stay() {
    let is_warm_up = |request: &Request| request.json["options"]["num_predict"] == 1;
    let rig = shared(Kind::Ollama, "").await;
    let settings = |keep_alive| json!({"options": {"num_ctx": 9000, "num_predict": 500}, "keep_alive": keep_alive});
    send(&rig, &and(asking(&[user("draw a fox")]), settings("10m"))).await;
    let mut requests = Vec::new();
    until("a warm-up has come", || {
        requests.extend(rig.upstream.take());
        requests.iter().any(is_warm_up)
    })
    .await;
    assert_eq!((requests.len(), unloads(&rig)), (3, 1));
    assert!(
        requests
            .iter()
            .all(|request| request.json["options"]["num_ctx"] == 9000
                && request.json["keep_alive"] == "10m")
    );

    send(&rig, &and(asking(&[user("draw an owl")]), settings("0s"))).await;
    tokio::time::sleep(Duration::from_secs(4)).await;
    assert!(!rig.upstream.take().iter().any(is_warm_up));
}

#[tokio::test]
async fn our_errors_are_strings_and_the_upstreams_stay_its_own() {
    let rig = Rig::start("api_keys = ['the-owners-long-key', 'a-guests-long-key']").await;
    let body = asking(&[user("Hi")]);
    let refused: Value = rig
        .post(PATH, &body)
        .send()
        .await
        .unwrap()
        .json()
        .await
        .unwrap();
    assert!(refused["error"].as_str().unwrap().contains("API key"));

    rig.upstream
        .script(|_| Reply::json(404, "404 page not found"));
    let answer = rig
        .post(PATH, &body)
        .bearer_auth("a-guests-long-key")
        .send()
        .await
        .unwrap();
    assert_eq!(
        (answer.status().as_u16(), &*answer.text().await.unwrap()),
        (404, "404 page not found")
    );
    for (path, status) in [("/api/tags", 404), ("/api/pull", 403)] {
        assert_eq!(
            status_of(rig.get(path).bearer_auth("a-guests-long-key")).await,
            status
        );
    }
}

#[tokio::test]
async fn open_webui_gets_the_picture_inline() {
    let rig = Rig::start("").await;
    let request = rig
        .post(PATH, &asking(&[user("/draw a fox")]))
        .header("x-openwebui-chat-id", "1");
    assert!(
        Chat::parse(&request.send().await.unwrap().text().await.unwrap())
            .text
            .starts_with("![a fox](data:image/")
    );
}
