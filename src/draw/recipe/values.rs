//! A value for each of a workflow's placeholders.

use std::num::NonZeroU32;

use serde_json::Value;

use super::{Notes, Outline};
use crate::{
    draw::{CatalogSnapshot, Error, Order, Writer, names},
    wording::{options, shorten},
    workflow::{OwnValues, Param, Values, Workflow},
};

/// `draw.max_side` and `draw.max_steps`.
#[derive(Clone, Copy, Default)]
pub struct Limits {
    pub side: Option<NonZeroU32>,
    pub steps: Option<NonZeroU32>,
}

impl Limits {
    /// The least and the most that a number may be. The range widens to take in the workflow's own default, but never
    /// beyond a limit that has been set. The limit of a side holds for the largest pass.
    pub(in crate::draw) fn range(self, param: Param, workflow: &Workflow) -> (f64, f64) {
        let (least, most, limit): (f64, f64, _) = match param {
            Param::Width | Param::Height => (64.0, 4096.0, self.side),
            Param::Steps => (1.0, 150.0, self.steps),
            Param::Cfg => (1.0, 30.0, None),
            _ => (0.05, 1.0, None),
        };
        let default = default_number(param, workflow);
        let factor = || {
            if param == Param::Steps {
                1.0
            } else {
                workflow.largest_factor()
            }
        };
        let most = limit.map_or(most.max(default), |limit| {
            (f64::from(limit.get()) / factor()).floor()
        });
        (least.min(default).min(most), most)
    }

    /// The size on the workflow's step. One that is too large shrinks as a whole, and keeps its shape.
    pub(in crate::draw) fn fit(
        self,
        workflow: &Workflow,
        (width, height): (f64, f64),
    ) -> (u32, u32) {
        let wide = self.range(Param::Width, workflow);
        let high = self.range(Param::Height, workflow);
        let scale = (wide.1 / width).min(high.1 / height).min(1.0);
        let step = f64::from(workflow.size_step);
        let side = |side: f64, (least, most): (f64, f64)| {
            let steps = ((side * scale).max(least) / step).round();
            let most_steps = if self.side.is_some() {
                (most / step).floor()
            } else {
                f64::MAX
            };
            (steps.min(most_steps).max(1.0) * step) as u32
        };
        (side(width, wide), side(height, high))
    }
}

pub(in crate::draw) fn default_number(param: Param, workflow: &Workflow) -> f64 {
    let defaults = &workflow.defaults;
    match param {
        Param::Width => defaults.width.into(),
        Param::Height => defaults.height.into(),
        Param::Steps => defaults.steps.into(),
        Param::Cfg => defaults.cfg,
        _ => defaults.denoise,
    }
}

/// A size of the given shape with as many pixels as the workflow's default.
pub(in crate::draw) fn in_shape(workflow: &Workflow, wide: f64, high: f64) -> (f64, f64) {
    let pixels = f64::from(workflow.defaults.width) * f64::from(workflow.defaults.height);
    let scale = (pixels / (wide * high)).sqrt();
    (wide * scale, high * scale)
}

pub(in crate::draw) fn random_seed() -> u64 {
    rand::random::<u32>().into()
}

/// The workflow's own parameters.
pub(super) fn own(
    snapshot: &CatalogSnapshot,
    workflow: &Workflow,
    order: &Order,
    notes: &mut Notes,
) -> Result<OwnValues, Error> {
    let mut values = workflow.own_defaults();
    let declared = || {
        snapshot
            .workflows
            .iter()
            .flat_map(|workflow| workflow.parameters.keys())
            .map(String::as_str)
    };
    for (name, given) in &order.own {
        let called = order.writer.calls(name);
        match workflow
            .parameters
            .get(name)
            .map(|parameter| &parameter.domain)
        {
            Some(domain) => match domain.read(given) {
                Some(value) => {
                    values.insert(name.clone(), value);
                }
                None => notes.cannot(format!(
                    "{called} must be {domain}, not {:?}",
                    shorten(given, 80)
                ))?,
            },
            None if declared().any(|declared| declared == name) => {
                notes.has_no_effect(lacks(workflow, &called))
            }
            // Models make arguments up.
            None if order.writer == Writer::Model => {}
            None => notes.cannot(names::unknown_option(
                &called,
                options::names().chain(declared()),
            ))?,
        }
    }
    Ok(values)
}

fn lacks(workflow: &Workflow, argument: &str) -> String {
    format!("the workflow {} has no {argument} to set", workflow.name)
}

/// All that decides the values.
pub(super) struct Settings<'a> {
    pub workflow: &'a Workflow,
    pub order: &'a Order,
    /// The picture that is edited.
    pub source: Option<&'a Outline>,
    pub limits: Limits,
}

impl Settings<'_> {
    /// A value for each placeholder of the workflow's but the pictures. `negatives` are those of the presets.
    pub(super) fn values<'n>(
        &self,
        prompt: String,
        negatives: impl Iterator<Item = &'n str>,
        notes: &mut Notes,
    ) -> Result<Values, Error> {
        let Self {
            workflow, order, ..
        } = self;
        self.note_unused(notes)?;
        let defaults = &workflow.defaults;
        let (width, height) = self.size(notes)?;
        let negatives = [&*defaults.negative]
            .into_iter()
            .chain(negatives.map(|negative| negative as &str));
        let negative = joined(negatives.chain(order.negative.as_deref()));
        let mut values = Values::new();
        for param in Param::ALL
            .into_iter()
            .filter(|param| workflow.uses(*param) && !param.is_picture())
        {
            let value: Value = match param {
                Param::Prompt => prompt.as_str().into(),
                Param::Negative => negative.as_str().into(),
                Param::Width => width.into(),
                Param::Height => height.into(),
                Param::Steps => {
                    (self.number(param, order.steps.map(f64::from), notes)? as u32).into()
                }
                Param::Cfg => self.number(param, order.cfg, notes)?.into(),
                Param::Denoise => self.number(param, order.denoise, notes)?.into(),
                Param::Sampler => self
                    .one_of(param, order.sampler.as_deref(), &defaults.sampler, notes)?
                    .into(),
                Param::Scheduler => self
                    .one_of(
                        param,
                        order.scheduler.as_deref(),
                        &defaults.scheduler,
                        notes,
                    )?
                    .into(),
                Param::Seed => order.seed.unwrap_or_else(random_seed).into(),
                _ => self
                    .one_of(param, order.model.as_deref(), self.default_model()?, notes)?
                    .into(),
            };
            values.insert(param, value);
        }
        Ok(values)
    }

    /// Notes each argument of the order that the workflow has no placeholder for.
    fn note_unused(&self, notes: &mut Notes) -> Result<(), Error> {
        let Self {
            workflow, order, ..
        } = self;
        let given = [
            (Param::Negative, "negative", order.negative.is_some()),
            (Param::Width, "size", order.width.or(order.height).is_some()),
            (Param::Steps, "steps", order.steps.is_some()),
            (Param::Cfg, "cfg", order.cfg.is_some()),
            (Param::Denoise, "denoise", order.denoise.is_some()),
            (Param::Sampler, "sampler", order.sampler.is_some()),
            (Param::Scheduler, "scheduler", order.scheduler.is_some()),
            (Param::Seed, "seed", order.seed.is_some()),
        ];
        for (param, name, is_given) in given {
            if is_given && !workflow.uses(param) {
                notes.has_no_effect(lacks(workflow, &order.writer.calls(name)));
            }
        }
        // A different model would give quite another picture, so a person's order is refused and not merely remarked on.
        let models: Vec<String> = workflow.models().map(str::to_owned).collect();
        if !workflow.uses(Param::Model)
            && order
                .model
                .as_ref()
                .is_some_and(|model| names::choice(&models, model).is_none())
        {
            notes.cannot(lacks(workflow, &order.writer.calls("model")))?;
        }
        Ok(())
    }

    fn number(&self, param: Param, given: Option<f64>, notes: &mut Notes) -> Result<f64, Error> {
        let (least, most) = self.limits.range(param, self.workflow);
        if let Some(given) = given.filter(|given| !(least..=most).contains(given)) {
            notes.cannot(format!(
                "{} must be from {least} to {most}, not {given}",
                self.order.writer.calls(param.name())
            ))?;
        }
        Ok(given
            .unwrap_or(default_number(param, self.workflow))
            .clamp(least, most))
    }

    fn size(&self, notes: &mut Notes) -> Result<(u32, u32), Error> {
        let Self {
            workflow,
            order,
            limits,
            ..
        } = self;
        let (wide, high) = self.source.map_or(
            (workflow.defaults.width, workflow.defaults.height),
            |source| source.size,
        );
        let default = in_shape(workflow, wide.into(), high.into());
        if !workflow.uses(Param::Width) {
            return Ok(limits.fit(workflow, default));
        }
        let asked = [(Param::Width, order.width), (Param::Height, order.height)];
        let notes_before = notes.mended.len();
        for (side, given) in asked {
            self.number(side, given.map(f64::from), notes)?;
        }
        let size = limits.fit(
            workflow,
            (
                order.width.map_or(default.0, f64::from),
                order.height.map_or(default.1, f64::from),
            ),
        );
        let is_rounded = order.width.is_some_and(|width| width != size.0)
            || order.height.is_some_and(|height| height != size.1);
        // A side that was out of range has its own note already.
        let was_in_range = notes.mended.len() == notes_before;
        if is_rounded && was_in_range && order.writer != Writer::Model {
            let step = workflow.size_step;
            notes.remarks.push(format!(
                "the size was rounded to {}x{}, since the workflow takes multiples of {step}",
                size.0, size.1
            ));
        }
        Ok(size)
    }

    /// An edit by a workflow of ours keeps the checkpoint that drew the picture.
    fn default_model(&self) -> Result<&str, Error> {
        let workflow = self.workflow;
        let drew = self.source.and_then(|source| source.checkpoint.as_deref());
        let drew = drew.filter(|drew| {
            workflow.defaults.model.is_none() && workflow.models().any(|model| model == *drew)
        });
        let name = &workflow.name;
        let none = || {
            Error::Invalid(format!(
                "workflow {name:?} has {{{{model}}}}, and neither its defaults nor ComfyUI name one"
            ))
        };
        drew.or(workflow.default_model())
            .or(self.order.model.as_deref())
            .ok_or_else(none)
    }

    fn one_of(
        &self,
        param: Param,
        given: Option<&str>,
        default: &str,
        notes: &mut Notes,
    ) -> Result<String, Error> {
        let choices = self.workflow.choices(param);
        let Some(given) = given else {
            return Ok(default.into());
        };
        // While ComfyUI has not told what it has, it is left to judge what a person typed.
        if choices.is_empty() && self.order.writer == Writer::Person {
            return Ok(given.into());
        }
        if let Some(found) = names::choice(choices, given) {
            return Ok(found.clone());
        }
        notes.cannot(names::unknown(
            param.name(),
            given,
            choices.iter().map(String::as_str),
        ))?;
        Ok(default.into())
    }
}

/// Joins the negatives, so that none replaces the workflow's own. One that begins by repeating those before it, as a
/// model's may, adds only its rest.
fn joined<'n>(negatives: impl Iterator<Item = &'n str>) -> String {
    let mut kept: Vec<&str> = Vec::new();
    for negative in negatives.map(|negative| negative.trim().trim_end_matches(',')) {
        let before = kept.join(", ");
        let new = negative
            .strip_prefix(&before)
            .filter(|rest| rest.is_empty() || rest.starts_with(','));
        let new = new.unwrap_or(negative).trim_start_matches([',', ' ']);
        if !new.is_empty() && !kept.contains(&new) {
            kept.push(new);
        }
    }
    kept.join(", ")
}
