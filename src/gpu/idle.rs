//! Work that is done only while nobody else wants the GPU.

use std::time::Duration;

use tokio::{sync::watch, time::timeout};

use super::Status;

/// A frontend asks for a title and for tags one after the other, with less than this between them.
const QUIET: Duration = Duration::from_secs(1);

/// Runs `attempt` after a quiet spell. It may take one lease. The moment that anybody else asks for one it is dropped,
/// to be begun again after the next quiet spell.
pub(super) async fn run<F: Future<Output = ()>>(
    mut status: watch::Receiver<Status>,
    attempt: impl Fn() -> F,
) {
    while quiet_spell(&mut status).await.is_ok() {
        tokio::select! {
            biased;
            _ = status.wait_for(|now| now.demand() > 1) => {}
            () = attempt() => return,
        }
    }
}

/// Fails when the turns have ended.
async fn quiet_spell(status: &mut watch::Receiver<Status>) -> Result<(), watch::error::RecvError> {
    loop {
        status
            .wait_for(|now| now.demand() == 0 && !now.changing_hands)
            .await?;
        match timeout(QUIET, status.changed()).await {
            Ok(changed) => changed?,
            Err(_) => return Ok(()),
        }
    }
}
