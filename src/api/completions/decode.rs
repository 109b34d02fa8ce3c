//! Reads the upstream's frames, and its whole answers, as events.

use std::borrow::Cow;

use super::{ANSWER, THOUGHT_FIELDS, first_choice, read_finish, read_usage};
use crate::{
    api::{
        Decoder, Event, Frame, FrameKind, Reasoning, ThoughtField,
        calls::Piece,
        messages::{parts_of, read_part},
        request::Kind,
    },
    wire::{
        json::{self, Document, Json},
        sse,
    },
};

#[derive(Default)]
pub(super) struct ChunkDecoder {
    /// Once the model has said anything, no chunk is a banner.
    has_begun: bool,
    template: Option<Template>,
}

/// The last frame that said one piece of text and nothing else, less that text. Nearly every frame is the one before it
/// with another token in that place, and then needs no parsing.
struct Template {
    /// The frame without the text. `split` is the place between the string's two quotes.
    bytes: Vec<u8>,
    split: usize,
    /// None for the answer's own text.
    field: Option<ThoughtField>,
    frame: Frame,
}

impl Template {
    /// The text, if `raw` is this frame with another string in its place.
    fn fill<'r>(&self, raw: &'r [u8]) -> Option<Cow<'r, str>> {
        let (before, after) = self.bytes.split_at(self.split);
        let inside = raw.strip_prefix(before)?.strip_suffix(after)?;
        if inside
            .iter()
            .all(|&byte| byte >= b' ' && byte != b'"' && byte != b'\\')
        {
            return str::from_utf8(inside).ok().map(Cow::Borrowed);
        }
        let quoted = &raw[before.len() - 1..=before.len() + inside.len()];
        serde_json::from_slice(quoted).ok().map(Cow::Owned)
    }
}

fn text_event(field: Option<ThoughtField>, text: &str) -> Event<'_> {
    match field {
        Some(field) => Event::Thought(field, text),
        None => Event::Text(text),
    }
}

impl Decoder for ChunkDecoder {
    fn frame(&mut self, raw: &[u8], listen: &mut dyn FnMut(Event)) -> Frame {
        if let Some(template) = &self.template
            && let Some(text) = template.fill(raw)
        {
            listen(text_event(template.field, &text));
            return template.frame;
        }
        match sse::Event::read(&json::lossy(raw)) {
            sse::Event::Comment => return Frame::of(FrameKind::Comment),
            sse::Event::Stray(text) => {
                if let Some(error) = sse::stray_error(text) {
                    listen(Event::Error(error));
                }
            }
            sse::Event::Data(data) if data == "[DONE]" => listen(Event::Done),
            sse::Event::Data(data) => match Document::parse(data.as_bytes(), &ANSWER) {
                Ok(chunk) if is_error(chunk.root()) => listen(Event::Error(&data)),
                Ok(chunk) if !self.has_begun && is_banner(chunk.root()) => {
                    return Frame::of(FrameKind::Banner);
                }
                Ok(chunk) => return self.chunk(raw, chunk.root(), listen),
                Err(_) => {}
            },
        }
        Frame::of(FrameKind::Other)
    }
}

impl ChunkDecoder {
    fn chunk(&mut self, raw: &[u8], chunk: Json, listen: &mut dyn FnMut(Event)) -> Frame {
        let mut said = 0;
        read(chunk, "delta", &mut |event| {
            if !matches!(event, Event::Text("") | Event::Thought(_, "")) {
                said += 1;
                self.has_begun |= !matches!(event, Event::Usage(_));
            }
            listen(event);
        });
        let delta = first_choice(chunk).and_then(|choice| choice.get("delta"));
        let frame = Frame {
            kind: FrameKind::Chunk,
            is_opening: delta.is_some_and(|delta| delta.get("role").is_some()),
        };
        if said == 1
            && let Some(delta) = delta
        {
            self.template = template_of(raw, delta, frame);
        }
        frame
    }
}

pub(super) fn whole(body: &[u8], listen: &mut dyn FnMut(Event)) -> bool {
    let text = json::lossy(body);
    let Ok(answer) = Document::parse(text.as_bytes(), &ANSWER) else {
        return false;
    };
    let answer = answer.root();
    if is_error(answer) && answer.items("choices").next().is_none() {
        listen(Event::Error(&text));
        return false;
    }
    read(answer, "message", listen);
    listen(Event::Done);
    first_choice(answer).is_some()
}

fn template_of(raw: &[u8], delta: Json, frame: Frame) -> Option<Template> {
    /// A frame longer than this is no ordinary token, and is not worth keeping.
    const LONGEST: usize = 2048;
    let thoughts = THOUGHT_FIELDS.map(|field| (Some(field), delta.text_at(field.name())));
    let (field, text) = thoughts
        .into_iter()
        .chain([(None, delta.text_at("content"))])
        .find(|(_, text)| !text.is_empty())?;
    // There is no offset where the data had to be copied out of the frame to be read.
    let split = raw.element_offset(text.escaped().first()?)?;
    let after = &raw[split + text.escaped().len()..];
    if split + after.len() > LONGEST {
        return None;
    }
    Some(Template {
        bytes: [&raw[..split], after].concat(),
        split,
        field,
        frame,
    })
}

fn is_error(answer: Json) -> bool {
    answer.get("error").is_some() || answer.text_at("object").is("error")
}

/// llama-swap's chunks hold a piece of reasoning and nothing else: no id, no model, not even an index.
fn is_banner(chunk: Json) -> bool {
    let only_child =
        |object: Json<'_>, key| object.children().count() == 1 && object.get(key).is_some();
    let choice = first_choice(chunk)
        .filter(|choice| only_child(chunk, "choices") && only_child(*choice, "delta"));
    choice
        .and_then(|choice| choice.get("delta"))
        .is_some_and(|delta| only_child(delta, "reasoning_content"))
}

/// `key` names what a choice says: the delta of a chunk, or the message of a whole answer.
fn read(answer: Json, key: &str, listen: &mut dyn FnMut(Event)) {
    let choice = first_choice(answer);
    if let Some(message) = choice.and_then(|choice| choice.get(key)) {
        for field in THOUGHT_FIELDS {
            if let Some(thought) = message.get(field.name()).and_then(Json::text) {
                listen(Event::Thought(field, &thought.decode()));
            }
        }
        if let Some(blocks) = message
            .get(Reasoning::BLOCKS)
            .filter(|blocks| !blocks.is_blank())
        {
            listen(Event::ThoughtBlocks(blocks.raw()));
        }
        for part in parts_of(message.get("content")) {
            if let (Kind::Text, Some(text)) = read_part(part) {
                listen(Event::Text(&text.text().unwrap_or_default().decode()));
            }
        }
        for call in message.items("tool_calls") {
            listen(Event::Call(Piece {
                is_whole: key == "message",
                ..Piece::of_call(call)
            }));
        }
    }
    if let Some(usage) = read_usage(answer) {
        listen(Event::Usage(usage));
    }
    if let Some(reason) = choice
        .map(|choice| choice.text_at("finish_reason"))
        .filter(|reason| !reason.is_empty())
    {
        listen(Event::Finish(read_finish(&reason.decode())));
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn describe(decoder: &mut ChunkDecoder, raw: &str) -> (Frame, Vec<String>) {
        let mut events = Vec::new();
        let frame = decoder.frame(raw.as_bytes(), &mut |event| match event {
            Event::Text("") => {}
            Event::Text(text) => events.push(format!("text {text}")),
            Event::Finish(finish) => events.push(format!("{finish:?}")),
            _ => events.push("other".into()),
        });
        (frame, events)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]
        #[test]
        fn the_template_never_changes_what_a_frame_says(
            inside in r#"(a|é|"|\\|\\n|\\"|\\ud83d|\n| |","reasoning":"|"\},"finish_reason":"stop","x":\{"y":"){0,4}"#
        ) {
            let frame = |inside: &str| format!("data: {{\"id\":\"1\",\"choices\":[{{\"delta\":{{\"content\":\"{inside}\"}}}}]}}\n\n");
            let mut primed = ChunkDecoder::default();
            describe(&mut primed, &frame("first"));
            prop_assert!(primed.template.is_some());
            prop_assert_eq!(describe(&mut primed, &frame(&inside)), describe(&mut ChunkDecoder::default(), &frame(&inside)));
        }
    }
}
