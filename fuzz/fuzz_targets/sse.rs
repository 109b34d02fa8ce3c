//! In any dialect, any bytes, cut anywhere, come out of the relay unchanged unless it has a reason to touch them. What
//! comes out of an answer that is ours from the start is JSON.
#![no_main]

use drawthru::{
    api::{Finish, Framing, Request, calls::Toolbox},
    chat::{
        answer::Answer,
        gate::{Author, Gate, Mode},
        relay::{self, Relay, Whole},
    },
};
use drawthru_fuzz::{DIALECTS, greeting};
use serde_json::value::RawValue;

fn gate(mode: Mode) -> Gate {
    let toolbox = Toolbox {
        ours: vec!["draw_picture"],
        ..Toolbox::default()
    };
    Gate::new(mode, &toolbox, String::new())
}

/// None if the stream is refused.
fn relayed(request: &Request, stream: &[u8], mut answer: Answer) -> Option<Answer> {
    let mut relay = Relay::new(&*request.dialect, gate(Mode::Live));
    for chunk in stream.chunks(1 + stream.len() % 61) {
        relay.push(chunk, &mut answer).ok()?;
    }
    relay.push_end(&mut answer).ok()?;
    relay.finish(&mut answer);
    Some(answer)
}

fn assert_json(written: &[u8]) {
    for line in String::from_utf8_lossy(written).lines() {
        let data = line.strip_prefix("data: ").unwrap_or(line);
        if data.starts_with('{') {
            serde_json::from_str::<&RawValue>(data).unwrap();
        }
    }
}

libfuzzer_sys::fuzz_target!(|stream: &[u8]| {
    for request in DIALECTS.iter().map(greeting) {
        let new = |framing| Answer::new(&request, framing, String::new());
        if let Some(mut answer) = relayed(&request, stream, new(Framing::Stream)) {
            let sent = answer.take();
            let is_numbered_by_us = String::from_utf8_lossy(&sent)
                .contains("event: response.created\ndata: {\"response\":{\"id\":");
            assert!(answer.author() != Author::Upstream || sent == stream || is_numbered_by_us);
            answer.say("A note.");
            answer.end(Ok(Finish::Stop));
        }
        let mut ours = new(Framing::Stream);
        ours.take_over();
        if let Some(answer) = relayed(&request, stream, ours) {
            assert_json(&answer.end(Ok(Finish::Stop)));
        }
        if let Whole::Round { round, .. } =
            relay::read_whole(&*request.dialect, stream, gate(Mode::Gathered))
        {
            let mut answer = new(Framing::Whole);
            answer.keep_body(stream.to_vec().into());
            answer.show(&round, Mode::Gathered);
            serde_json::from_slice::<&RawValue>(&answer.end(Ok(Finish::Stop))).unwrap();
        }
    }
});
