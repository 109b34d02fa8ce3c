//! Whatever the fragments, the client gets valid events, calls numbered from 0, and none of ours.
#![no_main]

use drawthru::chat::{
    answer::{Answer, Touch},
    relay::{Mode, Relay},
};
use serde_json::{Value, json};

const NAMES: [&str; 7] = ["", "draw", "_picture", "draw_picture", "edit_picture", "search", "_2"];
const ARGUMENTS: [&str; 6] = ["", "{", "}", "{}", "\"prompt\":\"a\"", "{\"prompt\":\"b\"}"];

libfuzzer_sys::fuzz_target!(|fragments: Vec<(Option<u8>, u8, u8, u8)>| {
    let mut answer = Answer::new(true, true, "m");
    answer.raise(Touch::Ours);
    let mut relay = Relay::new(Mode::Live, &["draw_picture", "edit_picture"], None);
    for (index, id, name, arguments) in fragments {
        let pick = |from: &[&'static str], choice: u8| from[usize::from(choice) % from.len()];
        let function = json!({"name": pick(&NAMES, name), "arguments": pick(&ARGUMENTS, arguments)});
        let call =
            json!({"index": index.map(|index| index % 4), "id": pick(&["", "a", "b"], id), "function": function});
        let event = format!("data: {}\n\n", json!({"id": "x", "choices": [{"delta": {"tool_calls": [call]}}]}));
        relay.event(event.as_bytes(), &mut answer).unwrap();
    }
    let round = relay.end(false, &mut answer);
    assert!(round.ours.iter().all(|call| ["draw_picture", "edit_picture"].contains(&&*call.name)));
    let mut calls = 0;
    for event in String::from_utf8(answer.take().into()).unwrap().split_terminator("\n\n") {
        let chunk: Value = serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap();
        let index = chunk["choices"][0]["delta"]["tool_calls"][0]["index"].as_u64().unwrap() as usize;
        assert!(index <= calls, "a call's number was skipped");
        calls = calls.max(index + 1);
    }
    assert_eq!(calls, round.theirs.len());
});
