//! Runs the model's calls to our tools, and typed commands as if they were calls.

use std::collections::HashSet;

use serde_json::Value;
use tokio::time::{Duration, Instant};

use super::{Chat, history::Source, relay::Round, replay::Exchange};
use crate::{
    comfy,
    draw::{self, Arguments, Drawing, Finished, Order, Progress},
    openai::{calls::ToolCall, json, message, reasoning},
    pictures::{Call, Id, Origin, Picture},
    tasks::blocking,
    upstream,
    wording::{model, tool, user},
};

/// What this answer has drawn so far.
#[derive(Default)]
pub(super) struct Drawn {
    pub pictures: Vec<Id>,
    prompts: HashSet<String>,
    /// The arguments of calls that failed.
    failed: HashSet<String>,
    seeds: Vec<u64>,
    /// Whether the user has been told of the limit on pictures.
    limit_told: bool,
    interrupted: bool,
}

enum Step {
    Started(Drawing),
    /// An edit starts in its turn, since its source may be the picture before it.
    Edit(Arguments),
    Repeat,
    OverLimit,
    Refused(&'static str),
}

fn prompt_key(prompt: &str) -> String {
    prompt
        .to_lowercase()
        .split(|c: char| c.is_whitespace() || c.is_ascii_punctuation())
        .filter(|word| !word.is_empty())
        .collect::<Vec<_>>()
        .join(" ")
}

/// Some servers encode the arguments twice.
fn parse_arguments(text: &str) -> Option<(Arguments, String)> {
    match serde_json::from_str(text).ok()? {
        Value::Object(arguments) => Some((arguments, text.to_owned())),
        Value::String(inner) => parse_arguments(&inner),
        _ => None,
    }
}

impl Chat<'_> {
    /// Returns whether any call was more than a repeat.
    pub(super) async fn run_calls(&mut self, round: Round) -> bool {
        let cut_short = round.finish.as_deref() == Some("length");
        let mut origin = Origin {
            model: self.conversation.request.model.to_string(),
            reasoning: round.reasoning,
            ..Origin::new(&self.client.caller)
        };
        // The drawings of a round start together, so that they share one turn on the GPU.
        let mut room = self.studio.config.draw.max_pictures.get().saturating_sub(self.drawn.pictures.len());
        let mut steps = Vec::new();
        for ToolCall { id: their_id, name, arguments, extra_content } in round.ours {
            let id = Call::new_id();
            reasoning::rename_call(&mut origin.reasoning, &their_id, &id);
            // Arguments that are not JSON would make the server refuse the next round.
            let (parsed, arguments) =
                parse_arguments(&arguments).map_or((None, "{}".into()), |(parsed, text)| (Some(parsed), text));
            let call = Call { id, name, arguments, result: String::new(), extra_content };
            let step = match parsed {
                None if cut_short => Step::Refused(user::CUT_SHORT),
                _ if self.drawn.interrupted || self.drawn.failed.contains(&call.arguments) => Step::Repeat,
                None => Step::Refused(user::BAD_ARGUMENTS),
                Some(arguments) => self.begin(&call.name, arguments, &mut room),
            };
            steps.push((call, step));
        }
        let is_new = steps.iter().any(|(_, step)| !matches!(step, Step::Repeat));
        let mut calls = Vec::new();
        for (mut call, step) in steps {
            call.result = self.carry_out(step, &call, &origin).await;
            calls.push(call);
        }
        self.conversation.exchanges.push(Exchange { text: round.text, calls, origin });
        is_new
    }

    fn begin(&self, name: &str, mut arguments: Arguments, room: &mut usize) -> Step {
        if draw::given_text(&arguments, "prompt")
            .is_some_and(|prompt| self.drawn.prompts.contains(&prompt_key(&prompt)))
        {
            return Step::Repeat;
        }
        let Some(left) = room.checked_sub(1) else { return Step::OverLimit };
        *room = left;
        if !draw::given_seed(&arguments).is_some_and(|seed| self.knows_seed(seed)) {
            arguments.remove("seed");
        }
        if name == tool::EDIT_NAME { Step::Edit(arguments) } else { Step::Started(self.start(arguments, None, false)) }
    }

    /// Small models send the same made-up seed every time, and Regenerate would never give another picture.
    fn knows_seed(&self, seed: u64) -> bool {
        let digits = seed.to_string();
        let written = self
            .conversation
            .request
            .messages()
            .iter()
            .filter(|turn| matches!(message::role(turn), "user" | "system" | "developer"));
        let stands_in = |text| json::unescape(text).split(|c: char| !c.is_ascii_digit()).any(|number| number == digits);
        self.drawn.seeds.contains(&seed)
            || self.conversation.records.values().any(|record| record.seed() == Some(seed))
            || written.flat_map(message::texts).any(stands_in)
    }

    fn start(&self, arguments: Arguments, source: Option<Picture>, typed: bool) -> Drawing {
        let reviewer = self.studio.reviewer(Some(&self.conversation.request.model)).filter(|_| !typed);
        self.studio.draw(Order {
            arguments,
            source,
            typed,
            reviewer,
            credentials: upstream::credentials(&self.client.headers),
        })
    }

    /// Returns the tool result.
    async fn carry_out(&mut self, step: Step, call: &Call, origin: &Origin) -> String {
        let drawing = match step {
            Step::Repeat => return model::REPEAT.into(),
            Step::OverLimit => {
                let why = user::too_many_pictures(self.studio.config.draw.max_pictures.get());
                if !std::mem::replace(&mut self.drawn.limit_told, true) {
                    self.say(&user::not_drawn(&why));
                }
                return model::not_drawn(&why);
            }
            Step::Refused(why) => Err(why.to_owned()),
            Step::Started(drawing) => Ok(drawing),
            Step::Edit(arguments) => {
                self.source(&arguments).await.map(|source| self.start(arguments, Some(source), false))
            }
        };
        self.complete(drawing, call, origin).await
    }

    /// Draws without the model. The record is a call all the same, so that the model later sees how pictures are made.
    pub(super) async fn draw_as_typed(&mut self, arguments: Arguments) {
        let shelf = self.studio.catalog.shelf();
        let edits = draw::given_text(&arguments, "workflow")
            .and_then(|name| shelf.named(&name))
            .is_some_and(|workflow| workflow.edits());
        let name = if edits { tool::EDIT_NAME } else { tool::DRAW_NAME }.into();
        let call = Call {
            id: Call::new_id(),
            name,
            arguments: Value::from(arguments.clone()).to_string(),
            result: String::new(),
            extra_content: None,
        };
        let source = if edits { self.source(&arguments).await.map(Some) } else { Ok(None) };
        let drawing = source.map(|source| self.start(arguments, source, true));
        self.complete(drawing, &call, &Origin::new(&self.client.caller)).await;
    }

    async fn complete(&mut self, drawing: Result<Drawing, String>, call: &Call, origin: &Origin) -> String {
        let outcome = match drawing {
            Ok(drawing) => self.watch(drawing).await,
            Err(why) => Err(draw::Error::Invalid(why)),
        };
        match outcome {
            Ok(finished) => {
                let result = finished.tool_result();
                self.drawn.prompts.insert(prompt_key(finished.prompt()));
                let record = finished.record(Call { result: result.clone(), ..call.clone() }, origin.clone());
                self.drawn.seeds.extend(record.seed());
                for (id, picture) in &finished.pictures {
                    self.deliver(*id, picture, &record).await;
                    self.drawn.pictures.push(*id);
                }
                for why in &finished.lost {
                    self.say(&user::warning(&user::output_lost(why)));
                }
                result
            }
            Err(error) => {
                let interrupted = matches!(error, draw::Error::Comfy(comfy::Error::Interrupted));
                self.drawn.interrupted |= interrupted;
                self.drawn.failed.insert(call.arguments.clone());
                self.say(&user::not_drawn(&error.to_string()));
                let result = model::not_drawn(&error.to_string());
                if interrupted { format!("{result} {}", model::DO_NOT_RESTART) } else { result }
            }
        }
    }

    /// Waits for a drawing, with a few lines of progress: every change of stage, and of steps and places a handful.
    async fn watch(&mut self, drawing: Drawing) -> Result<Finished, draw::Error> {
        const QUIET: Duration = Duration::from_secs(15);
        let (mut said, mut said_at, mut lines) = (None, Instant::now(), 0);
        let gist = |progress| match progress {
            Progress::Job(comfy::Progress::Step(step, steps)) => {
                Progress::Job(comfy::Progress::Step(step.saturating_mul(4) / steps.max(1), 0))
            }
            other => other,
        };
        drawing
            .finish(|progress| {
                let goes_back = progress == Progress::Job(comfy::Progress::Running)
                    && matches!(said, Some(Progress::Job(comfy::Progress::Step(..))));
                let counts = matches!(progress, Progress::Job(_));
                let is_news = said != Some(gist(progress)) && !(counts && lines >= 8);
                if !goes_back && (is_news || (counts && said_at.elapsed() > QUIET)) {
                    (said, said_at, lines) = (Some(gist(progress)), Instant::now(), if counts { lines + 1 } else { 0 });
                    self.progress(&progress.to_string());
                }
            })
            .await
    }

    /// The picture that an edit means. Only this conversation's pictures can be named.
    async fn source(&self, arguments: &Arguments) -> Result<Picture, String> {
        let earlier = self.conversation.history.pictures.iter().map(|(_, source)| *source);
        let all: Vec<Source> = earlier.chain(self.drawn.pictures.iter().copied().map(Source::Drawn)).collect();
        let latest = all.last().ok_or(user::NOTHING_TO_EDIT)?;
        let name = draw::given_text(arguments, "picture").unwrap_or_default().to_lowercase();
        let by_name = all.iter().find(|source| matches!(source, Source::Drawn(id) if name.contains(&id.nickname())));
        let by_number = || {
            all.get(name.trim_start_matches("picture").trim_matches([' ', '#']).parse::<usize>().ok()?.checked_sub(1)?)
        };
        let means_latest = all.len() == 1
            || name.is_empty()
            || ["latest", "last", "current", "none", "null"].iter().any(|word| name.contains(word));
        let chosen = by_name.or_else(by_number).or(means_latest.then_some(latest));
        match *chosen.ok_or_else(|| user::no_such_picture(&name, all.len()))? {
            Source::Drawn(id) => self.studio.store.picture(id).await.ok_or(user::SOURCE_GONE.into()),
            Source::Other => Err(user::SOURCE_GONE.into()),
            Source::Attached(url) => {
                let url = self.conversation.request.bytes.slice_ref(url.as_bytes());
                blocking(move || Picture::from_data_url(&json::unescape(&json::lossy(&url))))
                    .await
                    .map_err(|why| why.to_string())
            }
        }
    }
}
