//! From the arguments that were given to the workflow and the values that are used.

use serde_json::{Map, Value};

use super::{CatalogSnapshot, Error, MAX_PROMPT, Writer};
use crate::workflow::{Param, Purpose, Values, Workflow, plain};

pub type Arguments = Map<String, Value>;

/// All of an order that decides its workflow and its values.
pub struct Terms<'a> {
    pub arguments: &'a Arguments,
    pub writer: Writer,
    /// The size of the picture to edit.
    pub source: Option<(u32, u32)>,
}

/// Refuses the arguments that no workflow could take.
pub(super) fn check(arguments: &Arguments) -> Result<(), Error> {
    given_text(arguments, "prompt").ok_or(Error::NoPrompt)?;
    let is_too_long = |value: &Value| value.as_str().is_some_and(|text| text.len() > MAX_PROMPT);
    if arguments.values().any(is_too_long) {
        return Err(Error::LongPrompt);
    }
    Ok(())
}

/// What a number may be. A workflow's own default always may.
pub(super) fn range(param: Param, workflow: &Workflow) -> (f64, f64) {
    let (least, most): (f64, f64) = match param {
        Param::Width | Param::Height => (64.0, 4096.0),
        Param::Steps => (1.0, 150.0),
        Param::Cfg => (1.0, 30.0),
        _ => (0.05, 1.0),
    };
    let default = default_number(param, workflow);
    (least.min(default), most.max(default))
}

fn default_number(param: Param, workflow: &Workflow) -> f64 {
    let defaults = &workflow.defaults;
    match param {
        Param::Width => defaults.width.into(),
        Param::Height => defaults.height.into(),
        Param::Steps => defaults.steps.into(),
        Param::Cfg => defaults.cfg,
        _ => defaults.denoise,
    }
}

fn on_step(side: f64, step: u32) -> u32 {
    ((side / f64::from(step)).round() as u32)
        .max(1)
        .saturating_mul(step)
}

/// A size of the given shape with as many pixels as the workflow's default.
pub(super) fn size_for(workflow: &Workflow, wide: f64, high: f64) -> (u32, u32) {
    let scale = (f64::from(workflow.defaults.width) * f64::from(workflow.defaults.height)
        / (wide * high))
        .sqrt();
    (
        on_step(wide * scale, workflow.size_step),
        on_step(high * scale, workflow.size_step),
    )
}

/// A size of the same shape with half the pixels, unless there is none.
pub(super) fn smaller(workflow: &Workflow, values: &Values) -> Option<(u32, u32)> {
    let side = |param| {
        Some(on_step(
            values.get(&param)?.as_f64()? * std::f64::consts::FRAC_1_SQRT_2,
            workflow.size_step,
        ))
    };
    Some((side(Param::Width)?, side(Param::Height)?))
        .filter(|(width, height)| *width.min(height) >= 64)
}

/// The seed in the arguments, exactly. A negative one asks for a random one.
pub fn given_seed(arguments: &Arguments) -> Option<u64> {
    plain(arguments.get("seed")?)
        .trim()
        .trim_end_matches(".0")
        .parse()
        .ok()
}

pub(super) fn random_seed() -> Value {
    rand::random::<u32>().into()
}

/// An argument as text, whatever its type. None when it is missing or blank.
pub fn given_text(arguments: &Arguments, key: &str) -> Option<String> {
    let text = match arguments.get(key)? {
        Value::Null => return None,
        Value::Array(items) => items.iter().map(plain).collect::<Vec<_>>().join(", "),
        value => plain(value),
    };
    Some(text).filter(|text| !text.trim().is_empty())
}

fn given_number(arguments: &Arguments, param: Param) -> Option<f64> {
    given_text(arguments, param.name())?
        .trim()
        .trim_end_matches("px")
        .parse()
        .ok()
        .filter(|number: &f64| number.is_finite())
}

/// The choice that `name` means, with no regard to case, folder or file ending, or the only one that contains it.
fn choice<'c>(choices: &'c [String], name: &str) -> Option<&'c String> {
    let name = name.trim().to_lowercase().replace('\\', "/");
    let forms = |choice: &String| {
        let path = choice.to_lowercase().replace('\\', "/");
        let file = path.rsplit('/').next().unwrap_or_default().to_owned();
        [
            file.rsplit_once('.')
                .map_or(&*file, |(stem, _)| stem)
                .to_owned(),
            file,
            path,
        ]
    };
    let mut containing = choices
        .iter()
        .filter(|choice| forms(choice)[2].contains(&name));
    let exact = choices
        .iter()
        .find(|choice| forms(choice)[2] == name)
        .or_else(|| choices.iter().find(|choice| forms(choice).contains(&name)));
    match (exact, containing.next(), containing.next()) {
        (None, only, None) => only,
        (exact, _, _) => exact,
    }
}

fn unknown<'n>(what: &str, name: &str, known: impl Iterator<Item = &'n String>) -> Error {
    let known: Vec<&str> = known.take(20).map(String::as_str).collect();
    Error::Invalid(format!(
        "there is no {what} {name:?}; choose from {}",
        known.join(", ")
    ))
}

pub(super) fn choose_workflow<'s>(
    snapshot: &'s CatalogSnapshot,
    terms: &Terms,
) -> Result<&'s Workflow, Error> {
    let purpose = if terms.source.is_some() {
        Purpose::Edit
    } else {
        Purpose::Draw
    };
    let candidates = snapshot.for_purpose(purpose);
    let default = candidates
        .clone()
        .next()
        .ok_or_else(|| Error::NoWorkflow(snapshot.why_none(purpose)))?;
    let asked = given_text(terms.arguments, "workflow");
    let named = asked
        .as_ref()
        .and_then(|name| snapshot.named(name))
        .filter(|workflow| workflow.purpose() == purpose);
    if let Some(name) = &asked
        && named.is_none()
        && terms.writer == Writer::Person
    {
        return Err(unknown(
            "workflow",
            name,
            candidates.map(|workflow| &workflow.name),
        ));
    }
    // A checkpoint runs only in a workflow of its own family.
    let model = given_text(terms.arguments, "model");
    let has_model = |workflow: &&Workflow| {
        model
            .as_ref()
            .and_then(|model| choice(workflow.choices(Param::Model), model))
            .is_some()
    };
    Ok(named
        .or_else(|| candidates.clone().find(has_model))
        .unwrap_or(default))
}

/// A value for each placeholder but the image. A model's mistakes are mended; a name that a person mistyped is an
/// error.
pub(super) fn values(workflow: &Workflow, terms: &Terms) -> Result<Values, Error> {
    let arguments = terms.arguments;
    let defaults = &workflow.defaults;
    let (width, height) = size(workflow, terms);
    let number = |param| {
        let (least, most) = range(param, workflow);
        let given = given_number(arguments, param).filter(|number| *number > 0.0);
        given.map_or(default_number(param, workflow), |number| {
            number.clamp(least, most)
        })
    };
    let one_of = |param: Param, default: &str| match (
        given_text(arguments, param.name()),
        workflow.choices(param),
    ) {
        (Some(name), []) if terms.writer == Writer::Person => Ok(name),
        (Some(name), choices) => match choice(choices, &name) {
            None if terms.writer == Writer::Person => {
                Err(unknown(param.name(), &name, choices.iter()))
            }
            found => Ok(found.map_or(default, String::as_str).to_owned()),
        },
        (None, _) => Ok(default.to_owned()),
    };
    let mut values = Values::new();
    for param in Param::ALL.into_iter().filter(|param| workflow.uses(*param)) {
        let value = match param {
            Param::Prompt => given_text(arguments, "prompt")
                .ok_or(Error::NoPrompt)?
                .into(),
            Param::Negative => {
                let is_filler = |text: &String| {
                    ["none", "null", "n/a", "empty"]
                        .iter()
                        .any(|filler| text.eq_ignore_ascii_case(filler))
                };
                given_text(arguments, "negative")
                    .filter(|text| !is_filler(text))
                    .unwrap_or_else(|| defaults.negative.clone())
                    .into()
            }
            Param::Width => width.into(),
            Param::Height => height.into(),
            Param::Steps => (number(param).round() as u32).into(),
            Param::Cfg | Param::Denoise => number(param).into(),
            Param::Sampler => one_of(param, &defaults.sampler)?.into(),
            Param::Scheduler => one_of(param, &defaults.scheduler)?.into(),
            Param::Seed => given_seed(arguments).map_or_else(random_seed, Value::from),
            Param::Model => {
                let none = || {
                    Error::Invalid(format!(
                        "workflow {:?} has {{{{model}}}}, and neither its defaults nor ComfyUI name one",
                        workflow.name
                    ))
                };
                Some(one_of(param, workflow.default_model().unwrap_or_default())?)
                    .filter(|model| !model.is_empty())
                    .ok_or_else(none)?
                    .into()
            }
            Param::Image => continue,
        };
        values.insert(param, value);
    }
    Ok(values)
}

fn size(workflow: &Workflow, terms: &Terms) -> (u32, u32) {
    let (default_width, default_height) = match terms.source {
        Some((wide, high)) => size_for(workflow, wide.into(), high.into()),
        None => (workflow.defaults.width, workflow.defaults.height),
    };
    let side = |param, default: u32| {
        given_number(terms.arguments, param)
            .filter(|side| *side > 0.0)
            .unwrap_or(default.into())
    };
    let width = side(Param::Width, default_width);
    let height = side(Param::Height, default_height);
    let wide = range(Param::Width, workflow);
    let high = range(Param::Height, workflow);
    // One that is too large shrinks as a whole, and keeps its shape.
    let scale = (wide.1 / width).min(high.1 / height).min(1.0);
    (
        on_step((width * scale).max(wide.0), workflow.size_step),
        on_step((height * scale).max(high.0), workflow.size_step),
    )
}
