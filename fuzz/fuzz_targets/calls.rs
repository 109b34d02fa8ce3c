//! Whatever the fragments, the client gets valid events, calls numbered from 0, and none of ours.
#![no_main]

use drawthru::{
    api::{Framing, calls::Toolbox},
    chat::{
        answer::Answer,
        gate::{Gate, Mode},
        relay::Relay,
    },
};
use serde_json::{Value, json};

const NAMES: [&str; 9] = [
    "functions.",
    "<|channel|>",
    "",
    "draw",
    "_picture",
    "draw_picture",
    "edit_picture",
    "search",
    "_2",
];
const ARGUMENTS: [&str; 6] = ["", "{", "}", "{}", "\"prompt\":\"a\"", "{\"prompt\":\"b\"}"];

libfuzzer_sys::fuzz_target!(|fragments: Vec<(Option<u8>, u8, u8, u8)>| {
    let request = drawthru_fuzz::greeting(&drawthru_fuzz::DIALECTS[0]);
    let mut answer = Answer::new(&request, Framing::Stream, String::new());
    answer.take_over();
    let toolbox = Toolbox {
        ours: vec!["draw_picture", "edit_picture"],
        ..Toolbox::default()
    };
    let mut relay = Relay::new(
        &*request.dialect,
        Gate::new(Mode::Live, &toolbox, String::new()),
    );
    for (index, id, name, arguments) in fragments {
        let pick = |from: &[&'static str], choice: u8| from[usize::from(choice) % from.len()];
        let function =
            json!({"name": pick(&NAMES, name), "arguments": pick(&ARGUMENTS, arguments)});
        let call = json!({"index": index.map(|index| index % 4), "id": pick(&["", "a", "b"], id), "function": function});
        let event = format!(
            "data: {}\n\n",
            json!({"id": "x", "choices": [{"delta": {"tool_calls": [call]}}]})
        );
        relay.push(event.as_bytes(), &mut answer).unwrap();
    }
    let round = relay.finish(&mut answer);
    assert!(
        round
            .ours
            .iter()
            .all(|call| ["draw_picture", "edit_picture"].contains(&&*call.name))
    );
    let mut calls = 0;
    for event in String::from_utf8(answer.take().into())
        .unwrap()
        .split_terminator("\n\n")
    {
        let chunk: Value = serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap();
        let index = chunk["choices"][0]["delta"]["tool_calls"][0]["index"]
            .as_u64()
            .unwrap() as usize;
        assert!(index <= calls, "a call's number was skipped");
        calls = calls.max(index + 1);
    }
    assert_eq!(calls, round.theirs.len());
});
