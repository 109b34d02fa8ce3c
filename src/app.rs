//! Builds the services and owns them. Only `server`, `cli`, `check` and `status` see this; every
//! other part gets what it needs.

use std::{io, sync::Arc, time::Duration};

use tokio::sync::Semaphore;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    api::{Dialects, PictureToolRunner},
    chat::{self, side_requests::SideRequests},
    comfy::Comfy,
    config::Config,
    draw::{self, Catalog, Studio},
    gpu::Gpu,
    metrics::Metrics,
    pictures::Store,
    status::Monitor,
    upstream::Upstream,
};

/// How long cancelled jobs have to leave ComfyUI, and the GPU to come free, when the process ends.
const CLOSE_LIMIT: Duration = Duration::from_secs(25);

pub struct App {
    pub dialects: Dialects,
    pub config: Arc<Config>,
    pub upstream: Arc<Upstream>,
    pub comfy: Comfy,
    pub gpu: Arc<Gpu>,
    pub catalog: Arc<Catalog>,
    pub store: Store,
    pub metrics: Arc<Metrics>,
    pub monitor: Monitor,
    pub studio: Arc<Studio>,
    pub chats: Arc<chat::Services>,
    /// Cancelling this has every answer hand over what it has, and end.
    pub closing: CancellationToken,
    /// What must end before the process does: withdrawals, and handing the GPU back.
    tasks: TaskTracker,
}

impl App {
    /// Reads the workflows. It asks neither server anything.
    pub async fn open(config: Config) -> io::Result<Arc<Self>> {
        let config = Arc::new(config);
        let tasks = TaskTracker::new();
        let closing = CancellationToken::new();
        let metrics = Arc::new(Metrics::default());
        let upstream = Arc::new(Upstream::new(&config.upstream, metrics.clone())?);
        let comfy = Comfy::new(&config.comfyui, tasks.clone()).map_err(io::Error::other)?;
        let gpu = Arc::new(Gpu::new(
            &config.gpu,
            upstream.clone(),
            comfy.clone(),
            metrics.clone(),
            &tasks,
        ));
        let store = Store::new(&config.pictures);
        let catalog = Catalog::new(&config.draw, &comfy);
        catalog.read_folders().await;
        let studio = Arc::new(Studio {
            config: config.clone(),
            upstream: upstream.clone(),
            comfy: comfy.clone(),
            gpu: gpu.clone(),
            catalog: catalog.clone(),
            metrics: metrics.clone(),
            tasks: tasks.clone(),
            closing: closing.clone(),
            places: Semaphore::new(draw::MAX_WAITING),
            habits: draw::Habits::default(),
            journal: draw::journal::Journal::default(),
        });
        let chats = Arc::new(chat::Services {
            config: config.clone(),
            upstream: upstream.clone(),
            gpu: gpu.clone(),
            catalog: catalog.clone(),
            studio: studio.clone(),
            store: store.clone(),
            metrics: metrics.clone(),
            side_requests: SideRequests::new(&config.draw.skip_prompts),
            closing: closing.clone(),
        });
        let runner = if config.draw.images_api {
            PictureToolRunner::Us
        } else {
            PictureToolRunner::Upstream
        };
        Ok(Arc::new(Self {
            dialects: Dialects::new(runner),
            config,
            upstream,
            comfy,
            gpu,
            catalog,
            store,
            metrics,
            monitor: Monitor::default(),
            studio,
            chats,
            closing,
            tasks,
        }))
    }

    /// Waits, within a bound, until cancelled jobs have left ComfyUI and the GPU is free.
    pub async fn close(&self) {
        self.gpu.stop();
        self.tasks.close();
        let _ = tokio::time::timeout(CLOSE_LIMIT, self.tasks.wait()).await;
    }
}
