//! Any bytes, cut anywhere, come out of the relay unchanged unless it says that it touched them.
#![no_main]

use drawthru::{
    api::{Framing, calls::Toolbox},
    chat::{
        answer::Answer,
        gate::{Author, Gate, Mode},
        relay::Relay,
    },
};

libfuzzer_sys::fuzz_target!(|stream: &[u8]| {
    let mut answer = Answer::new(Framing::Stream, "m", String::new());
    let toolbox = Toolbox {
        ours: vec!["draw_picture"],
        ..Toolbox::default()
    };
    let mut relay = Relay::new(Gate::new(Mode::Live, &toolbox, String::new()));
    for chunk in stream.chunks(1 + stream.len() % 61) {
        if relay.push(chunk, &mut answer).is_err() {
            return;
        }
    }
    if relay.push_end(&mut answer).is_ok() {
        relay.finish(&mut answer);
        assert!(answer.author() != Author::Upstream || answer.take() == stream);
    }
});
