//! A workflow's `NAME.toml`.

use std::num::NonZeroU32;

use serde::Deserialize;

use super::{Parameters, Workflow, parameter};

/// The settings in a workflow's TOML. Whatever it leaves out stays as the workflow has it, so it can also change one that
/// we have built in or traced.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sidecar {
    description: Option<String>,
    size_step: Option<NonZeroU32>,
    defaults: GivenDefaults,
    /// These belong to the graph, so [`Workflow::new`] takes them.
    #[serde(deserialize_with = "parameter::table")]
    pub parameters: Parameters,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct GivenDefaults {
    negative: Option<String>,
    width: Option<u32>,
    height: Option<u32>,
    steps: Option<u32>,
    cfg: Option<f64>,
    sampler: Option<String>,
    scheduler: Option<String>,
    denoise: Option<f64>,
    model: Option<String>,
}

/// What fills a placeholder when an order says nothing of it.
#[derive(Clone, Debug)]
pub struct Defaults {
    pub negative: String,
    pub width: u32,
    pub height: u32,
    pub steps: u32,
    pub cfg: f64,
    pub sampler: String,
    pub scheduler: String,
    pub denoise: f64,
    /// None for the first that ComfyUI has.
    pub model: Option<String>,
}

impl Default for Defaults {
    fn default() -> Self {
        Self {
            negative: String::new(),
            width: 1024,
            height: 1024,
            steps: 20,
            cfg: 7.0,
            sampler: "euler".into(),
            scheduler: "normal".into(),
            denoise: 1.0,
            model: None,
        }
    }
}

impl Workflow {
    /// The workflow with the description, the step and the defaults that `sidecar` sets.
    pub fn with(self, sidecar: &Sidecar) -> Self {
        let Sidecar {
            description,
            size_step,
            defaults: given,
            ..
        } = sidecar.clone();
        let old = self.defaults;
        Self {
            description: description.unwrap_or(self.description),
            size_step: size_step.map_or(self.size_step, NonZeroU32::get),
            defaults: Defaults {
                negative: given.negative.unwrap_or(old.negative),
                width: given.width.unwrap_or(old.width),
                height: given.height.unwrap_or(old.height),
                steps: given.steps.unwrap_or(old.steps),
                cfg: given.cfg.unwrap_or(old.cfg),
                sampler: given.sampler.unwrap_or(old.sampler),
                scheduler: given.scheduler.unwrap_or(old.scheduler),
                denoise: given.denoise.unwrap_or(old.denoise),
                model: given.model.or(old.model),
            },
            ..self
        }
    }
}
