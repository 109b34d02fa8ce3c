//! The real binary between a stand-in model server and a stand-in ComfyUI.
#![allow(clippy::unwrap_used)]

#[path = "../support/mod.rs"]
mod support;

mod access;
mod answer;
mod buttons;
mod cli;
mod comfy;
mod commands;
mod dialects;
mod drawing;
mod editing;
mod editor;
mod faults;
mod frontends;
mod gpu;
mod graphs;
mod history;
mod images_api;
mod import;
mod loras;
#[cfg(target_os = "linux")]
mod memory;
mod ollama;
mod options;
mod ours;
mod presets;
mod properties;
mod refusals;
mod reply_first;
mod response_reader;
mod responses;
mod review;
mod rig;
mod shapes;
mod sources;
mod status;
#[cfg(target_os = "linux")]
mod tls;
mod tracing;
mod transparency;
mod warm_up;
mod workflows;
mod written_calls;

/// What nearly every test needs.
mod prelude {
    pub(crate) use serde_json::{Value, json};
    pub(crate) use tokio_util::sync::CancellationToken;

    pub(crate) use crate::{
        answer::Answer,
        rig::*,
        support::{
            comfy::{Fate, paint},
            model::{event, obliging, one_by_one, says, stream},
            until,
            upstream::{Kind, Reply, Request, Step},
        },
    };
}
