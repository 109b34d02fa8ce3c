//! Any bytes, cut anywhere, come out of the relay unchanged unless it says that it touched them.
#![no_main]

use drawthru::{
    chat::{
        answer::{Answer, Touch},
        relay::{Mode, Relay},
    },
    wire::sse::Framer,
};

libfuzzer_sys::fuzz_target!(|stream: &[u8]| {
    let (mut framer, mut answer) = (Framer::default(), Answer::new(true, true, "m"));
    let mut relay = Relay::new(Mode::Live, &["draw_picture"], None);
    for mut chunk in stream.chunks(1 + stream.len() % 61) {
        while let Some(event) = framer.next(&mut chunk).unwrap() {
            if relay.event(&event, &mut answer).is_err() {
                return;
            }
        }
    }
    if relay.event(&framer.take_rest(), &mut answer).is_ok() {
        relay.end(false, &mut answer);
        assert!(answer.touch != Touch::None || answer.take() == stream);
    }
});
