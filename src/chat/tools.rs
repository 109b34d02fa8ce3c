//! Runs the model's calls to our tools, and typed commands as if they were calls.

use std::{collections::HashSet, sync::Arc, time::Instant};

use serde_json::Value;

use super::{
    Client, Services, conversation::Conversation, delivery::Courier, gate::Round, history::Source,
    markup, output::Output, progress::Narrator, replay::Exchange, sources,
};
use crate::{
    api::{Finish, Role, ToolCall},
    comfy,
    draw::{self, Arguments, Drawing, Finished, Order, Writer},
    pictures::{Call, Id, Origin, Picture},
    tasks, upstream,
    wire::json::Text,
    wording::{model as to_model, tool, user as to_user},
    workflow::Purpose,
};

/// The drawing side of one answer.
pub(super) struct Tools<'c> {
    services: &'c Services,
    client: &'c Client,
    conversation: &'c Arc<Conversation>,
    /// What this answer has drawn so far.
    pictures: Vec<Id>,
    prompts: HashSet<String>,
    seeds: Vec<u64>,
    /// The arguments of the calls that failed.
    failed: HashSet<String>,
    has_told_of_limit: bool,
    /// Somebody has stopped a job in ComfyUI, so no further one is started.
    was_interrupted: bool,
}

/// What is to be done about one call.
enum Task {
    Started(Drawing),
    /// An edit starts in its turn, since its source may be the picture before it.
    Edit(Arguments),
    Repeat,
    OverLimit,
    NoSuchTool,
    Refused(&'static str),
}

/// What a round's calls came to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Worth {
    OnlyRepeats,
    /// The model has something new to hear, but there is no new picture.
    News,
    Picture,
}

/// A prompt without what small models vary when they repeat a call.
fn gist(prompt: &str) -> String {
    let lower = prompt.to_lowercase();
    let words = lower.split(|c: char| c.is_whitespace() || c.is_ascii_punctuation());
    words
        .filter(|word| !word.is_empty())
        .collect::<Vec<_>>()
        .join(" ")
}

/// The arguments, and their text. Some servers encode them twice.
fn parse_arguments(text: &str) -> Option<(Arguments, String)> {
    if text.len() > 8 * draw::MAX_PROMPT {
        return None;
    }
    match serde_json::from_str(text).ok()? {
        Value::Object(arguments) => Some((arguments, text.to_owned())),
        Value::String(inner) => parse_arguments(&inner),
        _ => None,
    }
}

impl<'c> Tools<'c> {
    pub(super) fn new(
        services: &'c Services,
        client: &'c Client,
        conversation: &'c Arc<Conversation>,
    ) -> Self {
        Self {
            services,
            client,
            conversation,
            pictures: Vec::new(),
            prompts: HashSet::new(),
            seeds: Vec::new(),
            failed: HashSet::new(),
            has_told_of_limit: false,
            was_interrupted: false,
        }
    }

    /// Runs the round's calls to our tools.
    pub(super) async fn run(&mut self, round: Round, output: &mut Output) -> (Exchange, Worth) {
        let mut origin = Origin {
            model: self.conversation.request.model.clone(),
            reasoning: round.reasoning,
            ..Origin::new(&self.client.caller)
        };
        let pictures_before = self.pictures.len();
        // The drawings of a round start together, so that they share one turn on the GPU.
        let mut room = self
            .services
            .config
            .draw
            .max_pictures
            .get()
            .saturating_sub(pictures_before);
        let mut tasks = Vec::new();
        for ToolCall {
            id: servers_id,
            name,
            arguments,
            signature,
        } in round.ours
        {
            let id = Call::new_id();
            origin.reasoning.rename_call(&servers_id, &id);
            // Arguments that are not JSON would make the server refuse the next round.
            let (parsed, arguments) = parse_arguments(&arguments)
                .map_or((None, "{}".into()), |(parsed, text)| (Some(parsed), text));
            let call = Call {
                id,
                name,
                arguments,
                result: String::new(),
                signature,
            };
            let task = match parsed {
                _ if self.conversation.toolbox.find(&call.name).is_none() => Task::NoSuchTool,
                None if round.finish == Some(Finish::OutOfTokens) => {
                    Task::Refused(to_user::CUT_SHORT)
                }
                _ if self.was_interrupted || self.failed.contains(&call.arguments) => Task::Repeat,
                None => Task::Refused(to_user::BAD_ARGUMENTS),
                Some(arguments) => self.begin(&call.name, arguments, &mut room).await,
            };
            tasks.push((call, task));
        }
        let mut worth = if tasks.iter().all(|(_, task)| matches!(task, Task::Repeat)) {
            Worth::OnlyRepeats
        } else {
            Worth::News
        };
        let mut calls = Vec::new();
        for (mut call, task) in tasks {
            call.result = self.carry_out(task, &call, &origin, output).await;
            calls.push(call);
        }
        if self.pictures.len() > pictures_before {
            worth = Worth::Picture;
        }
        // The client's copy of the text has had whatever was open closed, and a later turn must replay the same bytes.
        let text = [round.text.as_str(), &markup::gap_after(&round.text)].concat();
        (
            Exchange {
                text,
                calls,
                origin,
            },
            worth,
        )
    }

    async fn begin(&self, name: &str, mut arguments: Arguments, room: &mut usize) -> Task {
        if draw::given_text(&arguments, "prompt")
            .is_some_and(|prompt| self.prompts.contains(&gist(&prompt)))
        {
            return Task::Repeat;
        }
        if *room == 0 {
            return Task::OverLimit;
        }
        *room -= 1;
        match draw::given_seed(&arguments) {
            Some(seed) if self.knows_seed(seed).await => {}
            _ => drop(arguments.remove("seed")),
        }
        if name == tool::EDIT_NAME {
            Task::Edit(arguments)
        } else {
            Task::Started(self.start(arguments, None, Writer::Model))
        }
    }

    /// Small models send the same made-up seed every time, and Regenerate would never give another picture.
    async fn knows_seed(&self, seed: u64) -> bool {
        if self.seeds.contains(&seed)
            || self
                .conversation
                .records
                .values()
                .any(|record| record.seed() == Some(seed))
        {
            return true;
        }
        let conversation = self.conversation.clone();
        tasks::by_size(conversation.size(), move || {
            let digits = seed.to_string();
            let turns = conversation
                .request
                .turns()
                .filter(|turn| matches!(turn.role(), Role::User | Role::System));
            turns.flat_map(|turn| turn.texts()).any(|text| {
                text.decode()
                    .split(|c: char| !c.is_ascii_digit())
                    .any(|number| number == digits)
            })
        })
        .await
    }

    fn start(&self, arguments: Arguments, source: Option<Picture>, writer: Writer) -> Drawing {
        let studio = &self.services.studio;
        let reviewer = match writer {
            Writer::Model => studio.reviewer(Some(&self.conversation.request.model)),
            Writer::Person => None,
        };
        studio.draw(Order {
            arguments,
            source,
            writer,
            reviewer,
            credentials: upstream::credentials(&self.client.headers),
        })
    }

    /// Returns the tool result.
    async fn carry_out(
        &mut self,
        task: Task,
        call: &Call,
        origin: &Origin,
        output: &mut Output,
    ) -> String {
        let drawing = match task {
            Task::Repeat => return to_model::REPEAT.into(),
            Task::NoSuchTool => {
                return to_model::no_such_tool(&call.name, &self.conversation.toolbox.ours);
            }
            Task::OverLimit => {
                let why = to_user::too_many_pictures(self.services.config.draw.max_pictures.get());
                if !std::mem::replace(&mut self.has_told_of_limit, true) {
                    output.say(&to_user::not_drawn(&why));
                }
                return to_model::not_drawn(&why);
            }
            Task::Refused(why) => Err(why.to_owned()),
            Task::Started(drawing) => Ok(drawing),
            Task::Edit(arguments) => self
                .source(&arguments, output)
                .await
                .map(|source| self.start(arguments, Some(source), Writer::Model)),
        };
        self.complete(drawing, call, origin, output).await
    }

    /// Draws without the model. The record is a call all the same, so that the model later sees how pictures are made.
    pub(super) async fn draw_as_typed(&mut self, arguments: Arguments, output: &mut Output) {
        let snapshot = self.services.catalog.snapshot();
        let workflow =
            draw::given_text(&arguments, "workflow").and_then(|name| snapshot.named(&name));
        let purpose = workflow.map_or(Purpose::Draw, |workflow| workflow.purpose());
        let call = Call {
            id: Call::new_id(),
            name: tool::name_for(purpose).into(),
            arguments: Value::from(arguments.clone()).to_string(),
            result: String::new(),
            signature: None,
        };
        let source = match purpose {
            Purpose::Edit => self.source(&arguments, output).await.map(Some),
            Purpose::Draw => Ok(None),
        };
        let drawing = source.map(|source| self.start(arguments, source, Writer::Person));
        self.complete(drawing, &call, &Origin::new(&self.client.caller), output)
            .await;
    }

    /// Waits for a drawing and delivers it. Returns the tool result.
    async fn complete(
        &mut self,
        drawing: Result<Drawing, String>,
        call: &Call,
        origin: &Origin,
        output: &mut Output,
    ) -> String {
        let mut narrator = Narrator::default();
        let narrate = |progress| {
            if narrator.is_worth_a_line(progress, Instant::now()) {
                output.progress(&progress.to_string());
            }
        };
        let outcome = match drawing {
            Ok(drawing) => drawing.finish(narrate).await,
            Err(why) => Err(draw::Error::Invalid(why)),
        };
        match outcome {
            Ok(finished) => self.deliver(&finished, call, origin, output).await,
            Err(error) => self.report_failure(&error, call, output),
        }
    }

    async fn deliver(
        &mut self,
        finished: &Finished,
        call: &Call,
        origin: &Origin,
        output: &mut Output,
    ) -> String {
        let result = finished.tool_result();
        let record = finished.record(
            Call {
                result: result.clone(),
                ..call.clone()
            },
            origin.clone(),
        );
        self.prompts.insert(gist(finished.prompt()));
        self.seeds.extend(record.seed());
        let courier = Courier {
            services: self.services,
            client: self.client,
            request: &self.conversation.request,
        };
        for (id, picture) in &finished.pictures {
            courier.deliver(*id, picture, &record, output).await;
            self.pictures.push(*id);
        }
        for why in &finished.lost {
            output.warn(&to_user::output_lost(why));
        }
        result
    }

    fn report_failure(&mut self, error: &draw::Error, call: &Call, output: &mut Output) -> String {
        self.failed.insert(call.arguments.clone());
        output.say(&to_user::not_drawn(&error.to_string()));
        let result = to_model::not_drawn(&error.to_string());
        if matches!(error, draw::Error::Comfy(comfy::Error::Interrupted)) {
            self.was_interrupted = true;
            return format!("{result} {}", to_model::DO_NOT_RESTART);
        }
        result
    }

    /// The picture that an edit means. Only this conversation's pictures can be named.
    async fn source(&self, arguments: &Arguments, output: &mut Output) -> Result<Picture, String> {
        let Conversation {
            history, records, ..
        } = &**self.conversation;
        // A link with no record is one that the model made up, or that of a picture that has been deleted.
        let is_dead = |source: &Source| matches!(source, Source::Drawn { id, .. } if !records.contains_key(id));
        let earlier = history.sources.iter().map(|(_, source)| source);
        let ends_in_dead_link =
            self.pictures.is_empty() && earlier.clone().next_back().is_some_and(is_dead);
        let now: Vec<Source> = self
            .pictures
            .iter()
            .map(|&id| Source::Drawn {
                id,
                alt: String::new(),
            })
            .collect();
        let all: Vec<&Source> = earlier
            .filter(|source| !is_dead(source))
            .chain(&now)
            .collect();
        if all.is_empty() && ends_in_dead_link {
            return Err(to_user::SOURCE_GONE.into());
        }
        let place = sources::choose(
            &all,
            &draw::given_text(arguments, "picture").unwrap_or_default(),
        )?;
        if ends_in_dead_link && place + 1 == all.len() {
            output.warn(to_user::DEAD_LINK_SKIPPED);
        }
        match all[place].clone() {
            Source::Drawn { id, .. } => self
                .services
                .store
                .picture(id)
                .await
                .ok_or(to_user::SOURCE_GONE.into()),
            Source::Other => Err(to_user::SOURCE_GONE.into()),
            Source::Attached(url) => {
                let picture = tasks::by_size(url.len(), move || {
                    Picture::from_data_url(&Text::new(&url).decode())
                })
                .await;
                picture.map_err(|why| why.to_string())
            }
        }
    }

    /// Tells the user if the model has written a link to a picture that was never drawn.
    pub(super) async fn check_links(&self, links: &[Option<Id>], output: &mut Output) {
        let named: HashSet<Id> = links.iter().flatten().copied().collect();
        let stored = self.services.store.records(named.clone()).await;
        if links.contains(&None) || stored.len() < named.len() {
            output.warn(to_user::MADE_UP_LINK);
        }
    }
}
