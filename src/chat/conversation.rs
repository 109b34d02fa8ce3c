//! The client's request with all that we know of it, and the upstream's request that is made from it.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, LazyLock, OnceLock},
};

use bytes::Bytes;
use memchr::memmem::Finder;

use super::{
    history::{History, Source, TooManyMarks, whole_text},
    intent::Intent,
    markup::{Appearance, Scope},
    odd_images::{self, Converted},
    recovery::{Images, Latest, Past, Plan, Tools},
    replay::{Exchange, Position, Replayer},
    side_requests::SideRequests,
    words::Sender,
};
use crate::{
    api::{
        AnswerEdit, Attachment, Edits, Message, PromptEdit, Request, Role, TurnEdit,
        calls::{Others, Toolbox},
    },
    draw::{Order, Tool, Writer},
    pictures::{Id, Record},
    tasks,
    wording::{model as to_model, tool::DRAW_NAME},
};

/// Only the end of a trailing assistant turn matters to what is written after it.
const LEAD_IN: usize = 64 * 1024;

/// A chat request and what we know of it. It is filled in before the first round, and does not change after that.
pub struct Conversation {
    pub request: Request,
    pub intent: Intent,
    pub history: History,
    /// The records of those pictures in the history that really are ours.
    pub records: HashMap<Id, Record>,
    pub toolbox: Toolbox,
    /// The schemas of `toolbox.ours`.
    schemas: Vec<Bytes>,
    /// The latest picture, for the model to see.
    pub latest: Option<LatestPicture>,
    /// The text of a trailing assistant turn, which the client shows before our answer.
    pub lead_in: String,
    /// Made when an attempt first needs it.
    converted: OnceLock<Converted>,
}

impl Drop for Conversation {
    fn drop(&mut self) {
        tasks::discard(self.size(), std::mem::take(&mut self.history));
    }
}

pub struct LatestPicture {
    /// The user turn that follows it.
    pub turn: usize,
    pub data_url: Arc<str>,
}

impl Conversation {
    /// Finds the request's intent and reads its history. This takes time in proportion to the body.
    pub fn read(
        request: Request,
        side_requests: &SideRequests,
        sender: Sender,
    ) -> Result<Self, TooManyMarks> {
        let intent = Intent::of(&request, side_requests, sender);
        let scope = if intent == Intent::SideRequest {
            Scope::Everything
        } else {
            Scope::Prose
        };
        let history = History::read(&request, scope)?;
        let last = request.turn(request.last_index());
        let mut lead_in = String::new();
        if last.role() == Role::Assistant {
            let text = whole_text(last);
            let start = text.floor_char_boundary(text.len().saturating_sub(LEAD_IN));
            lead_in = text.split_at(start).1.to_owned();
        }
        Ok(Self {
            request,
            intent,
            history,
            records: HashMap::new(),
            toolbox: Toolbox::default(),
            schemas: Vec::new(),
            latest: None,
            lead_in,
            converted: OnceLock::new(),
        })
    }

    /// Offers these tools, if the request has room for them. A client's tool of the same name wins.
    pub fn offer(&mut self, tools: &[Tool]) {
        let request = &self.request;
        if !self.intent.may_draw() || !request.has_room_for_tools() || request.has_tool(DRAW_NAME) {
            return;
        }
        if has_drawn_itself(request) {
            return;
        }
        for tool in tools.iter().filter(|tool| !request.has_tool(tool.name)) {
            self.toolbox.ours.push(tool.name);
            self.schemas.push(tool.schema.clone());
        }
        if !request.settings.has_tools {
            self.toolbox.others = Others::Us;
        }
    }

    /// For a model that is to get none of our tools.
    pub fn withdraw_tools(&mut self) {
        self.toolbox = Toolbox::default();
        self.schemas.clear();
    }

    /// Gives an order the size that the client has set on its API's tool for pictures, unless a person has typed one.
    pub fn apply_wishes(&self, order: &mut Order) {
        let is_typed =
            order.writer == Writer::Person && (order.width.is_some() || order.height.is_some());
        if !is_typed
            && let Some(tool) = &self.request.settings.picture_tool
            && let Some((width, height)) = tool.size
        {
            order.width = Some(width);
            order.height = Some(height);
        }
    }

    /// The indexes in `history.images` of the images that are left out when only `sent` are sent.
    pub fn lost_images(&self, sent: Images) -> impl DoubleEndedIterator<Item = usize> {
        let images = &self.history.images;
        (0..images.len()).filter(move |&place| match sent {
            Images::All => false,
            Images::Readable => self
                .converted
                .get()
                .is_some_and(|converted| converted.get(&place) == Some(&None)),
            Images::UserTurns => images[place].role != Role::User,
            Images::Newest => place + 1 < images.len(),
            Images::None => true,
        })
    }

    /// Converts the images that are neither PNG nor JPEG, for every plan but [`Images::All`]. This takes long.
    pub fn convert_images(&self) {
        self.converted
            .get_or_init(|| odd_images::convert(&self.history.images));
    }

    /// The style that the latest picture of this conversation was left with.
    pub fn style(&self) -> Option<&str> {
        let mut shown = self
            .history
            .sources
            .iter()
            .rev()
            .filter_map(|(_, source)| match source {
                Source::Drawn {
                    id,
                    appearance: Appearance::Shown,
                    ..
                } => self.records.get(id),
                _ => None,
            });
        shown.find_map(|record| record.making.style.as_deref())
    }

    /// About how many bytes [`Self::compose`] has to go through.
    pub fn size(&self) -> usize {
        self.request.body().len() + self.records.len() * 2048
    }

    /// The body of one attempt. `exchanges` are this answer's rounds so far.
    pub fn compose(&self, plan: Plan, exchanges: &[Exchange]) -> Vec<Bytes> {
        self.request.edited(self.edits(plan, exchanges))
    }

    /// A body that has the upstream read what the next message's will begin with, and write one token.
    pub fn compose_warm_up(&self, plan: Plan, exchanges: &[Exchange]) -> Vec<Bytes> {
        // The next message will have a newer picture attached, and to a later turn.
        let plan = Plan {
            latest: Latest::LeftOut,
            ..plan
        };
        self.request.edited(Edits {
            max_tokens: Some(1),
            ..self.edits(plan, exchanges)
        })
    }

    fn edits<'a>(&'a self, plan: Plan, exchanges: &'a [Exchange]) -> Edits<'a> {
        let request = &self.request;
        let mut edits = Edits {
            max_tokens: None,
            turns: self.prompt_edits(plan),
            appended: Vec::new(),
            tools: if plan.tools == Tools::None {
                &[]
            } else {
                &self.schemas
            },
            forced_tool: if plan.tools == Tools::Forced {
                Some(DRAW_NAME)
            } else {
                None
            },
        };
        let last = request.last_index();
        let mut trailing = None;
        let mut replayer = Replayer::new(&self.records, &request.model, plan.past);
        for (&index, answer) in &self.history.answers {
            let turn = request.turn(index);
            if index == last {
                trailing = Some(replayer.edit(turn, answer, Position::Trailing));
            } else {
                let edit = replayer.edit(turn, answer, Position::Earlier);
                edits.turns.push((index, TurnEdit::Answer(edit)));
            }
        }
        if request.turn(last).role() == Role::Assistant {
            edits.turns.extend(
                self.trailing_edit(trailing, plan.past, exchanges)
                    .map(|edit| (last, edit)),
            );
        } else {
            edits.appended = self.exchange_messages("", plan.past, exchanges);
        }
        edits
    }

    /// A trailing assistant turn is the start of this answer. Once the answer has a round, it is part of that round,
    /// since servers refuse two assistant turns in a row.
    fn trailing_edit<'a>(
        &'a self,
        edit: Option<AnswerEdit<'a>>,
        past: Past,
        exchanges: &'a [Exchange],
    ) -> Option<TurnEdit<'a>> {
        let ends_at_picture =
            |edit: &AnswerEdit| !edit.before.is_empty() && edit.text.as_deref() == Some("");
        if exchanges.is_empty() && !edit.as_ref().is_some_and(ends_at_picture) {
            return edit.map(TurnEdit::Answer);
        }
        let AnswerEdit {
            mut before, text, ..
        } = edit.unwrap_or_default();
        let start =
            text.unwrap_or_else(|| whole_text(self.request.turn(self.request.last_index())));
        before.extend(self.exchange_messages(&start, past, exchanges));
        Some(TurnEdit::Replace(before))
    }

    /// The messages for this answer's rounds so far. The text of the first continues `start`.
    fn exchange_messages<'a>(
        &self,
        mut start: &str,
        past: Past,
        exchanges: &'a [Exchange],
    ) -> Vec<Message<'a>> {
        let mut messages = Vec::new();
        for exchange in exchanges {
            let text = continued(std::mem::take(&mut start), &exchange.text);
            messages.extend(exchange.messages(&text, past, &self.request.model));
        }
        messages
    }

    fn prompt_edits(&self, plan: Plan) -> Vec<(usize, TurnEdit<'_>)> {
        let mut edits: BTreeMap<usize, PromptEdit> = BTreeMap::new();
        for (&turn, texts) in &self.history.reworded {
            edits.entry(turn).or_default().texts = texts;
        }
        let mut images: BTreeMap<usize, Option<&str>> = BTreeMap::new();
        if plan.images != Images::All
            && let Some(converted) = self.converted.get()
        {
            images.extend(
                converted
                    .iter()
                    .filter_map(|(place, url)| Some((*place, Some(url.as_deref()?)))),
            );
        }
        images.extend(self.lost_images(plan.images).map(|place| (place, None)));
        for (place, url) in images {
            let image = &self.history.images[place];
            edits
                .entry(image.turn)
                .or_default()
                .images
                .push((image.part, url));
        }
        for edit in edits.values_mut() {
            let dropped = edit.images.iter().filter(|(_, url)| url.is_none()).count();
            if dropped > 0 {
                edit.note = Some(to_model::images_removed(dropped, plan.fault));
            }
        }
        if let Some(latest) = &self.latest
            && plan.latest == Latest::Attached
        {
            let attachment = Attachment {
                data_url: &latest.data_url,
                caption: to_model::PICTURE_ATTACHED,
            };
            edits.entry(latest.turn).or_default().attachment = Some(attachment);
        }
        edits
            .into_iter()
            .map(|(turn, edit)| (turn, TurnEdit::Prompt(edit)))
            .collect()
    }
}

/// Whether Open WebUI has just drawn what was asked for, as it does in its legacy mode. It says so in the
/// system message, and a model with our tool would draw it again.
fn has_drawn_itself(request: &Request) -> bool {
    static NOTICE: LazyLock<Finder> =
        LazyLock::new(|| Finder::new("context>The requested image has been "));
    request
        .instructions()
        .any(|text| NOTICE.find(text.escaped()).is_some())
}

/// All of an assistant turn that began with `start` and went on with `text`. llama.cpp repeats the start in its reply.
pub(super) fn continued<'t>(start: &str, text: &'t str) -> std::borrow::Cow<'t, str> {
    if text.starts_with(start.trim_end()) {
        text.into()
    } else {
        [start, text].concat().into()
    }
}
