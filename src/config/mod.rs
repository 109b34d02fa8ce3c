//! The settings. `docs/configuration.md` explains each.

mod load;
mod values;

use std::{
    net::{Ipv4Addr, SocketAddr},
    num::{NonZeroU32, NonZeroUsize},
    path::PathBuf,
    time::Duration,
};

use hyper::Method;
pub use load::{Error, Flags, default_file};
use serde::Deserialize;
pub use values::{Delivery, Endpoint, Globs, Secret};

const FOUR: NonZeroUsize = NonZeroUsize::new(4).expect("4 is not 0");

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    #[serde(deserialize_with = "values::address")]
    pub listen: SocketAddr,
    pub public_url: Option<Endpoint>,
    #[serde(deserialize_with = "values::list")]
    pub api_keys: Vec<Secret>,
    pub allow_anonymous: bool,
    #[serde(deserialize_with = "values::list")]
    pub allowed_origins: Vec<String>,
    pub upstream: Upstream,
    pub comfyui: Comfy,
    pub draw: Draw,
    pub review: Review,
    pub gpu: Gpu,
    pub pictures: Pictures,
    #[serde(skip)]
    sources: load::Sources,
}

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Upstream {
    pub url: Endpoint,
    pub api_key: Option<Secret>,
}

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Comfy {
    pub url: Endpoint,
    pub api_key: Option<Secret>,
    #[serde(deserialize_with = "values::duration")]
    pub timeout: Duration,
}

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Draw {
    pub workflows: PathBuf,
    pub default: Option<String>,
    pub default_edit: Option<String>,
    pub presets: PathBuf,
    pub style: Option<String>,
    pub max_side: Option<NonZeroU32>,
    pub max_steps: Option<NonZeroU32>,
    pub instructions: String,
    pub max_pictures: NonZeroUsize,
    pub skip_models: Globs,
    #[serde(deserialize_with = "values::list")]
    pub skip_prompts: Vec<String>,
    pub reply_after: bool,
    pub delivery: Delivery,
    pub progress: bool,
    pub images_api: bool,
}

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Review {
    pub enabled: bool,
    pub model: Option<String>,
    pub max_tries: NonZeroUsize,
    pub prompt: Option<String>,
}

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Gpu {
    pub share: bool,
    #[serde(deserialize_with = "values::duration")]
    pub wait: Duration,
    #[serde(deserialize_with = "values::duration_or_zero")]
    pub reply_first: Duration,
    pub warm_up: bool,
    pub ignore_models: Globs,
    pub unload_url: Option<Endpoint>,
    #[serde(deserialize_with = "values::method")]
    pub unload_method: Method,
}

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Pictures {
    pub dir: PathBuf,
    #[serde(deserialize_with = "values::size")]
    pub max_size: Option<u64>,
    pub keep_workflow: bool,
}

impl Config {
    /// `public_url`, less the `/v1` that people paste with it.
    pub fn public_base(&self) -> Option<&str> {
        Some(self.public_url.as_ref()?.base().trim_end_matches("/v1"))
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 8190).into(),
            public_url: None,
            api_keys: Vec::new(),
            allow_anonymous: false,
            allowed_origins: Vec::new(),
            upstream: Upstream::default(),
            comfyui: Comfy::default(),
            draw: Draw::default(),
            review: Review::default(),
            gpu: Gpu::default(),
            pictures: Pictures::default(),
            sources: load::Sources::default(),
        }
    }
}

impl Default for Upstream {
    fn default() -> Self {
        Self {
            url: Endpoint::local(8080),
            api_key: None,
        }
    }
}

impl Default for Comfy {
    fn default() -> Self {
        Self {
            url: Endpoint::local(8188),
            api_key: None,
            timeout: Duration::from_secs(600),
        }
    }
}

impl Default for Draw {
    fn default() -> Self {
        Self {
            workflows: "workflows".into(),
            default: None,
            default_edit: None,
            presets: "presets".into(),
            style: None,
            max_side: None,
            max_steps: None,
            instructions: String::new(),
            max_pictures: FOUR,
            skip_models: Globs::default(),
            skip_prompts: Vec::new(),
            reply_after: true,
            delivery: Delivery::Auto,
            progress: true,
            images_api: true,
        }
    }
}

impl Default for Review {
    fn default() -> Self {
        Self {
            enabled: false,
            model: None,
            max_tries: FOUR,
            prompt: None,
        }
    }
}

impl Default for Gpu {
    fn default() -> Self {
        Self {
            share: false,
            wait: Duration::from_secs(300),
            reply_first: Duration::from_secs(5),
            warm_up: true,
            ignore_models: Globs::default(),
            unload_url: None,
            unload_method: Method::POST,
        }
    }
}

impl Default for Pictures {
    fn default() -> Self {
        let dir = dirs::data_dir()
            .unwrap_or_default()
            .join("drawthru")
            .join("pictures");
        Self {
            dir,
            max_size: None,
            keep_workflow: false,
        }
    }
}
