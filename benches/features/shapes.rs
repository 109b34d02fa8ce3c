//! Finding commands in what frontends send, and calls in what models write.

use serde_json::json;

use crate::{
    Bench, CHAT,
    common::{self, prose, request},
    request_row,
    support::{self, comfy::Comfy, model, upstream::Upstream},
    user,
};

const OPEN_WEBUI: &str = "Python/3.11 aiohttp/3.13";
const SILLYTAVERN: &str = "node-fetch";

impl Bench {
    pub(crate) async fn shapes(&self, megabytes: usize) {
        let text = prose(megabytes * 1_000_000, 7).replace("42 ", "\n\nBo: ");
        let command = "!draw a fox --size 64x64";
        let shapes = [
            (
                "A command after retrieved text",
                OPEN_WEBUI,
                format!("### Task:\nAnswer.\n\n<context>\n{text}\n</context>\n\n{command}"),
                "Open picture",
            ),
            (
                "A command in a chat folded into one message",
                SILLYTAVERN,
                format!("Be Bo.\n\n[New chat]\n\nAda: {text}\n\nAda: {command}"),
                "Open picture",
            ),
            (
                "A request for a title",
                OPEN_WEBUI,
                format!(
                    "### Task:\nGenerate a title.\n<chat_history>\nUSER: {text}\n</chat_history>"
                ),
                "Paris",
            ),
        ];
        for (name, agent, text, expected) in shapes {
            let post = self.http.post(format!("{}{CHAT}", self.proxy.url));
            let post = post
                .header("user-agent", agent)
                .json(&request("m", &[user(&text)]));
            request_row(
                name,
                &format!("{megabytes} MB"),
                &self.proxy,
                post,
                expected,
            )
            .await;
        }
    }
}

/// A stream of this many tokens, of which many could begin a call, and then one that the server has not parsed.
pub(crate) async fn written_call(tokens: usize, comfy: &Comfy) {
    let call = json!({"name": "draw_picture", "arguments": {"prompt": "a fox", "width": 64, "height": 64}});
    let text = "a <tool [TOOL {\"name `x` ".repeat(tokens / 5)
        + &format!("\n<tool_call>{call}</tool_call>");
    let upstream = Upstream::start(Default::default());
    upstream.setup().forgets = true;
    upstream.script(move |request| match request.last().0 {
        "tool" => model::says(request, "There.", &[]),
        _ => model::says(request, &text, &[]),
    });
    let home = tempfile::tempdir().unwrap();
    let proxy = common::drawthru(home.path(), &upstream.server.url, &comfy.server.url).await;
    let body = json!({"model": "m", "stream": true, "messages": [user("A fox, please.")]});
    let size = format!("{tokens} tokens");
    let post = support::client()
        .post(format!("{}{CHAT}", proxy.url))
        .json(&body);
    request_row(
        "A call written at the end of a stream",
        &size,
        &proxy,
        post,
        "Open picture",
    )
    .await;
}
