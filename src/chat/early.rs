//! Rounds that are asked for before the pictures that they follow have been drawn.
//!
//! The model is told a promise in place of each result. Its response is kept as it came, and is read like any other once
//! the promise has been kept. Until then nothing of it reaches the client or a record.

use std::collections::VecDeque;

use bytes::Bytes;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::{
    Services, batch::Batch, conversation::Conversation, gate::Round, model::Model, reading,
    replay::Exchange, tools::Tools,
};
use crate::upstream;

/// The upstream's response to an early round.
pub(super) enum Early {
    /// The request runs beside the drawing, and nothing has been read yet.
    UnderWay(AbortOnDropHandle<Result<upstream::Response, upstream::Error>>),
    /// A whole round, which needs the model no more.
    Kept(hyper::Response<Bytes>),
}

pub(super) struct EarlyRound {
    /// The last exchange as the model was told it.
    told: Exchange,
    pub response: Early,
    /// Its calls, if they are known.
    pub batch: Option<Batch>,
}

impl EarlyRound {
    /// Whether the model was told the truth.
    pub(super) fn follows(&self, exchange: &Exchange) -> bool {
        let mut calls = self.told.calls.iter().zip(&exchange.calls);
        calls.all(|(told, real)| told.result == real.result)
    }
}

/// When the round after a drawing is asked for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Timing {
    /// While the model is still loaded.
    Before,
    Beside,
    After,
}

/// Runs ahead of the drawings of one batch.
pub(super) struct Scout<'s> {
    pub services: &'s Services,
    pub conversation: &'s Conversation,
    pub model: &'s Model<'s>,
    pub tools: &'s Tools<'s>,
}

impl Scout<'_> {
    fn timing(&self) -> Timing {
        let Services {
            config,
            gpu,
            studio,
            upstream,
            ..
        } = self.services;
        let name = &self.conversation.request.model;
        let has_lost_gpu = gpu.needs_lease(name) && self.model.lease().is_none();
        if config.gpu.reply_first.is_zero() || has_lost_gpu {
            Timing::After
        } else if !(gpu.needs_lease(name) || studio.may_be_evicted()) {
            Timing::Beside
        } else if upstream.abilities(name).replies_slowly {
            Timing::After
        } else {
            Timing::Before
        }
    }

    /// The rounds after `batch` that can be had now, up to `most`. The drawings that they count on get their promises.
    pub(super) async fn run_ahead(&self, batch: &mut Batch, most: usize) -> VecDeque<EarlyRound> {
        let timing = self.timing();
        let mut rounds = VecDeque::<EarlyRound>::new();
        let mut ledger = self.tools.ledger().clone();
        let mut promised = Vec::new();
        while timing != Timing::After && rounds.len() < most {
            let last = match rounds.back_mut() {
                None => &mut *batch,
                Some(EarlyRound {
                    batch: Some(batch), ..
                }) => batch,
                Some(_) => break,
            };
            let Some(foreseen) = self.tools.foresee(last, &mut ledger).await else {
                break;
            };
            let has_nothing_to_draw = promised.is_empty() && foreseen.new_pictures == 0;
            if foreseen.finish.is_some() || has_nothing_to_draw {
                break;
            }
            if let Some(lease) = self.model.lease() {
                // They cannot run before the lease ends, but from now on no other chat gets ahead of them.
                self.tools.start_all(last);
                lease.note_progress();
            }
            let told = foreseen.exchange;
            promised.push(told.clone());
            self.services.metrics.early_rounds.inc();
            let request = self.model.request_after(&promised).send();
            if timing == Timing::Beside {
                let response = Early::UnderWay(AbortOnDropHandle::new(tokio::spawn(request)));
                rounds.push_back(EarlyRound {
                    told,
                    response,
                    batch: None,
                });
                break;
            }
            let Some((response, round)) = self.hear_in_time(request).await else {
                break;
            };
            let mut batch = None;
            if !round.ours.is_empty() {
                batch = Some(self.tools.plan(round, &ledger).await);
            }
            rounds.push_back(EarlyRound {
                told,
                response: Early::Kept(response),
                batch,
            });
        }
        rounds
    }

    /// None if the round is late, refused or cut. It is then asked for again after the drawing, with all the usual care.
    async fn hear_in_time(
        &self,
        request: impl Future<Output = Result<upstream::Response, upstream::Error>>,
    ) -> Option<(hyper::Response<Bytes>, Round)> {
        let hear = async { reading::keep(request.await.ok()?, self.conversation).await };
        let limit = self.services.config.gpu.reply_first;
        let heard = timeout(limit, hear).await;
        match heard {
            Ok(Some(_)) => {}
            Ok(None) => self.services.metrics.wasted_rounds.count("failed"),
            Err(_) => self.services.metrics.wasted_rounds.count("late"),
        }
        // Behind somebody else's answer, any model is late.
        if heard.is_err() && !self.services.gpu.is_crowded() {
            tracing::info!(
                "a reply took longer than gpu.reply_first, so for a while this model replies after its pictures"
            );
            let model = &self.conversation.request.model;
            self.services
                .upstream
                .learn(model, |abilities| abilities.replies_slowly = true);
        }
        heard.ok()?
    }
}
