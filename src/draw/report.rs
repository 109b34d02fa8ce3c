//! A drawing's log line and metrics, written however the drawing ends.

use std::{sync::Arc, time::Duration};

use tokio::time::timeout;

use super::Studio;
use crate::gpu::Tenant;

/// The GPU goes back after 30 idle seconds at the latest, unless more drawings keep it.
const WAIT_FOR_FREE: Duration = Duration::from_secs(60);

pub(super) struct Report {
    studio: Arc<Studio>,
    pub(super) outcome: &'static str,
    pub(super) workflow: String,
    pub(super) tries: usize,
    pub(super) wait: Duration,
    pub(super) unload: Duration,
    pub(super) render: Duration,
    /// The last GPU turn that it had.
    pub(super) turn: Option<u64>,
}

impl Report {
    pub(super) fn new(studio: Arc<Studio>) -> Self {
        studio.metrics.drawing.inc();
        Self {
            studio,
            outcome: "cancelled",
            workflow: String::new(),
            tries: 0,
            wait: Duration::ZERO,
            unload: Duration::ZERO,
            render: Duration::ZERO,
            turn: None,
        }
    }
}

impl Drop for Report {
    fn drop(&mut self) {
        let Self {
            outcome,
            tries,
            wait,
            unload,
            render,
            turn,
            ..
        } = *self;
        let metrics = self.studio.metrics.clone();
        let workflow = std::mem::take(&mut self.workflow);
        metrics.drawing.dec();
        metrics.count_drawing(outcome);
        let status = self.studio.gpu.status();
        // The memory is freed after the picture has gone out, and the line waits for that.
        self.studio.tasks.spawn(async move {
            let mut free = Duration::ZERO;
            if let Some((mut status, turn)) = status.zip(turn)
                && let Ok(Ok(now)) = timeout(
                    WAIT_FOR_FREE,
                    status.wait_for(|now| now.turn > turn && now.holder == Tenant::Upstream),
                )
                .await
            {
                free = now.handover;
            }
            let mut line = format!("drawing {outcome}: workflow={workflow:?} tries={tries}");
            for (stage, time) in [
                ("wait", wait),
                ("unload", unload),
                ("render", render),
                ("free", free),
            ] {
                metrics.time_stage(stage, time);
                line += &format!(" {stage}={:.2}s", time.as_secs_f64());
            }
            tracing::info!("{line}");
        });
    }
}
