//! The calls that the model has made to our tools in one round, and what is to be done about each.

use std::sync::Arc;

use serde_json::Value;

use super::{
    command::Typed, conversation::Conversation, gate::Round, intent::Intent, ledger::Ledger,
    markup, replay::Exchange,
};
use crate::{
    api::{Finish, Role},
    config,
    draw::{self, Arguments, CatalogSnapshot, Commission, Drawing, Order, Writer},
    pictures::{Call, Caller, Id, Origin},
    tasks,
    wording::{model as to_model, tool, user as to_user},
};

/// What is to be done about one call.
pub(super) enum Task {
    /// A drawing that can start at any time.
    Draw(Commission),
    Started(Drawing),
    /// An edit starts in its turn, since its source may be the picture before it.
    Edit(Commission),
    /// Nothing is drawn, and the model is told this.
    Answer(String),
    /// The call repeats an earlier one, or comes after an interrupted job, and nothing is drawn.
    Repeat,
    /// The answer has all the pictures that it may have. The model is told this each time, and the user once.
    OverLimit(String),
    /// It fails for this reason.
    Refused(String),
}

/// How the round that made a batch left the answer.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Outlook {
    /// The model waits for the results.
    Open,
    /// The model ran out of tokens.
    Cut,
    /// The client has calls of its own to run, and will ask again.
    ClientsTurn,
    OnlyRepeats,
}

pub(super) struct Batch {
    /// The calls' results are filled in as they come.
    pub exchange: Exchange,
    /// One for each call.
    pub tasks: Vec<Task>,
    outlook: Outlook,
}

/// What a batch came to.
pub(super) struct Settled {
    pub exchange: Exchange,
    pub new_pictures: usize,
    /// Set if the answer ends here.
    pub finish: Option<Finish>,
}

impl Batch {
    /// The batch with these results, once it has given `new_pictures`.
    pub(super) fn settle(
        &self,
        results: Vec<String>,
        new_pictures: usize,
        settings: &config::Draw,
    ) -> Settled {
        let mut exchange = self.exchange.clone();
        for (call, result) in exchange.calls.iter_mut().zip(results) {
            call.result = result;
        }
        let finish = match self.outlook {
            Outlook::Cut => Some(Finish::OutOfTokens),
            Outlook::ClientsTurn => Some(Finish::Calls),
            Outlook::OnlyRepeats => Some(Finish::Stop),
            Outlook::Open if new_pictures > 0 && !settings.reply_after => Some(Finish::Stop),
            Outlook::Open => None,
        };
        Settled {
            exchange,
            new_pictures,
            finish,
        }
    }
}

/// Makes batches of rounds. It starts nothing and tells nobody, so it can be asked about rounds that may be thrown away.
pub(super) struct Planner<'p> {
    pub conversation: &'p Arc<Conversation>,
    pub caller: &'p Caller,
    pub max_pictures: usize,
    pub ledger: &'p Ledger,
    pub snapshot: &'p CatalogSnapshot,
}

/// What carries over from one call of a batch to the next.
struct Running {
    /// How many more drawings the answer may have.
    room: usize,
    style: Option<String>,
}

impl Planner<'_> {
    pub(super) async fn plan(&self, round: Round) -> Batch {
        let mut origin = Origin {
            model: self.conversation.request.model.clone(),
            reasoning: round.reasoning,
            ..Origin::new(self.caller)
        };
        let is_cut = round.finish == Some(Finish::OutOfTokens);
        let toolbox = &self.conversation.toolbox;
        let mut running = Running {
            room: self.max_pictures.saturating_sub(self.ledger.pictures.len()),
            style: self
                .ledger
                .style()
                .or(self.conversation.style())
                .map(str::to_owned),
        };
        let mut calls = Vec::new();
        let mut tasks = Vec::new();
        for made in round.ours {
            let id = Call::new_id();
            origin.reasoning.rename_call(&made.id, &id);
            let (parsed, arguments) = parse_arguments(&made.arguments).unzip();
            // Arguments that are not JSON would make the server refuse the next round.
            let arguments = arguments.unwrap_or_else(|| "{}".into());
            tasks.push(match parsed {
                _ if toolbox.find(&made.name).is_none() => {
                    Task::Answer(to_model::no_such_tool(&made.name, &toolbox.ours))
                }
                None if is_cut => Task::Refused(to_user::CUT_SHORT.into()),
                _ if self.ledger.was_interrupted || self.ledger.failed.contains(&arguments) => {
                    Task::Repeat
                }
                None => Task::Refused(to_user::BAD_ARGUMENTS.into()),
                Some(arguments) => self.task(&made.name, &arguments, &mut running).await,
            });
            calls.push(Call {
                id,
                name: made.name,
                arguments,
                result: String::new(),
                signature: made.signature,
            });
        }
        let outlook = if is_cut {
            Outlook::Cut
        } else if !round.theirs.is_empty() {
            Outlook::ClientsTurn
        } else if tasks.iter().all(|task| matches!(task, Task::Repeat)) {
            Outlook::OnlyRepeats
        } else {
            Outlook::Open
        };
        // The client's copy of the text has had whatever was open closed, and a later turn must replay the same bytes.
        let text = [round.text.as_str(), &markup::gap_after(&round.text)].concat();
        Batch {
            exchange: Exchange {
                text,
                calls,
                origin,
            },
            tasks,
            outlook,
        }
    }

    async fn task(&self, name: &str, arguments: &Arguments, running: &mut Running) -> Task {
        let mut order = match Order::read(arguments, Writer::Model) {
            Ok(order) => order,
            Err(why) => return Task::Refused(why.to_string()),
        };
        if let Intent::Image(_, Typed::Order(typed)) = &self.conversation.intent {
            order = typed.worded_by(order);
        }
        self.conversation.apply_wishes(&mut order);
        if self.ledger.has_drawn(&order) {
            return Task::Repeat;
        }
        if running.room == 0 {
            return Task::OverLimit(to_user::too_many_pictures(self.max_pictures));
        }
        running.room -= 1;
        if order.writer == Writer::Model
            && let Some(seed) = order.seed
            && !self.knows_seed(seed).await
        {
            order.seed = None;
        }
        let style = running.style.clone();
        if order
            .style
            .as_ref()
            .is_some_and(|style| self.snapshot.knows_style(style))
        {
            running.style.clone_from(&order.style);
        }
        // A link in the prompt names a picture, whichever tool it came with.
        let is_meant = |name: &String| order.writer == Writer::Person || Id::in_url(name).is_some();
        let has_link = order.pictures.iter().any(is_meant);
        let commission = Commission {
            order,
            style,
            ..Commission::default()
        };
        if name == tool::EDIT_NAME || has_link {
            Task::Edit(commission)
        } else {
            Task::Draw(commission)
        }
    }

    /// Whether the seed is that of an earlier picture, or stands in a user or system turn. Any other is dropped: small
    /// models send the same made-up seed every time, and Regenerate would never give another picture.
    async fn knows_seed(&self, seed: u64) -> bool {
        let mut records = self.conversation.records.values();
        if self.ledger.seeds.contains(&seed) || records.any(|record| record.seed() == Some(seed)) {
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
