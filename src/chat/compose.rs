//! Makes the upstream's request from the client's, by splicing.

use std::{collections::HashMap, sync::Arc};

use bytes::Bytes;

use super::{
    history::{self, History},
    ladder::{Images, Plan},
    replay::{Exchange, Replayer},
};
use crate::{
    openai::{
        json::{self, Json, Splices},
        message,
        request::ChatRequest,
    },
    pictures::{Id, Record},
    wording::{model as say, tool::DRAW_NAME},
};

/// The client's request, and all that may be added to it.
pub struct Conversation<'a> {
    pub request: ChatRequest<'a>,
    pub history: History<'a>,
    pub records: HashMap<Id, Record>,
    pub tools: Vec<Bytes>,
    /// The latest picture as a data URL, and the user turn that follows it.
    pub shown: Option<(usize, Arc<str>)>,
    /// The rounds of this answer so far.
    pub exchanges: Vec<Exchange>,
}

impl<'a> Conversation<'a> {
    pub fn new(request: ChatRequest<'a>) -> Self {
        let history = History::read(request.messages());
        Self { request, history, records: HashMap::new(), tools: Vec::new(), shown: None, exchanges: Vec::new() }
    }

    /// The places in the history's images of those that are left out.
    pub fn lost_images(&self, sent: Images) -> Vec<usize> {
        let images = &self.history.images;
        let lost = images.iter().enumerate().filter(|(place, (_, from_user))| match sent {
            Images::All => false,
            Images::UserTurns => !from_user,
            Images::Newest => place + 1 < images.len(),
            Images::None => true,
        });
        lost.map(|(place, _)| place).collect()
    }

    pub fn compose(&self, plan: Plan) -> Vec<Bytes> {
        let (request, history) = (&self.request, &self.history);
        let (root, messages) = (&request.root, request.messages());
        let mut splices = Splices::new(request.bytes);

        let mut replayer = Replayer {
            records: &self.records,
            model: &request.model,
            as_calls: plan.replay,
            replayed: Default::default(),
        };
        for (&index, turn) in &history.turns {
            splices.replace(&messages[index], replayer.rewrite(&messages[index], turn));
        }

        let lost: Vec<usize> = self.lost_images(plan.images).into_iter().map(|place| history.images[place].0).collect();
        let shown = self.shown.as_ref().filter(|_| plan.shown);
        let mut changed: Vec<usize> =
            history.reworded.iter().chain(&lost).chain(shown.map(|(index, _)| index)).copied().collect();
        changed.sort_unstable();
        changed.dedup();
        for index in changed {
            let losing = lost.partition_point(|&other| other <= index) - lost.partition_point(|&other| other < index);
            let picture = shown.filter(|(turn, _)| *turn == index).map(|(_, url)| &**url);
            splices.set(&messages[index], "content", [content(&messages[index], losing, plan, picture).into()]);
        }

        if let Some(list) = root.get("messages") {
            for exchange in &self.exchanges {
                splices.append(list, if plan.replay { exchange.as_calls(&request.model) } else { exchange.as_text() });
            }
        }
        match root.get("tools").filter(|tools| !tools.children.is_empty()) {
            _ if !plan.tools => {}
            Some(theirs) => self.tools.iter().for_each(|tool| splices.append(theirs, tool.clone())),
            None => {
                let before = std::iter::once("[").chain(std::iter::repeat(",")).map(Bytes::from);
                splices.set(
                    root,
                    "tools",
                    before.zip(self.tools.iter().cloned()).flat_map(<[Bytes; 2]>::from).chain(["]".into()]),
                );
            }
        }
        if plan.forced {
            splices.set(
                root,
                "tool_choice",
                [format!(r#"{{"type":"function","function":{{"name":"{DRAW_NAME}"}}}}"#).into()],
            );
        }
        splices.finish()
    }
}

/// The content of a message that is not the assistant's, less its first `losing` images and plus our picture.
/// A note goes into the message itself, since many templates take no extra turn.
fn content(original: &Json, losing: usize, plan: Plan, picture: Option<&str>) -> String {
    enum Part<'p> {
        Text(String),
        /// With its text, if it is one.
        Kept(&'p str, Option<&'p str>),
    }
    let mut to_lose = 0..losing;
    let kept = message::parts(original).iter().filter(|part| !(message::is_image(part) && to_lose.next().is_some()));
    let mut parts: Vec<Part> = kept
        .map(|part| {
            let text = message::part_text(part);
            let reworded = text.and_then(|text| history::reword(message::role(original), text));
            reworded.or_else(|| part.escaped().map(str::to_owned)).map_or(Part::Kept(part.raw, text), Part::Text)
        })
        .collect();
    parts.extend((losing > 0).then(|| Part::Text(json::escape(&say::images_removed(losing, plan.fault)))));
    let image = picture.map(message::image_part);
    if let Some(image) = &image {
        // Before the user's own words and images, which came after it.
        parts.splice(0..0, [Part::Kept(image, None), Part::Text(json::escape(say::PICTURE_ATTACHED))]);
    }
    let texts = parts.iter().map(|part| match part {
        Part::Text(text) => Some(text.as_str()),
        Part::Kept(_, text) => *text,
    });
    // Some servers refuse any list of parts.
    if let Some(texts) = texts.collect::<Option<Vec<_>>>() {
        return ["\"", &texts.join("\\n\\n"), "\""].concat();
    }
    let raw = parts.iter().filter_map(|part| match part {
        Part::Text(text) => (!text.is_empty()).then(|| message::text_part(text)),
        Part::Kept(raw, _) => Some((*raw).to_owned()),
    });
    json::array(&raw.collect::<Vec<_>>())
}
