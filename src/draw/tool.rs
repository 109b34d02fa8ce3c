//! The tools' schemas, built from the workflows. They use only the keywords that every server takes.

use bytes::Bytes;
use serde_json::{Map, Value, json};

use super::{
    CatalogSnapshot,
    preset::PresetKind,
    recipe::values::{self, Limits},
};
use crate::{
    wording::{shorten, tool as descriptions},
    workflow::{
        Kind, Param, Workflow,
        parameter::{Domain, Parameter},
        plain,
    },
};

/// The lists' shares of a schema of about 3 KB. What does not fit can still be asked for by name.
const ROOM_FOR_MODELS: usize = 400;
const ROOM_FOR_NAMES: usize = 300;
const ROOM_FOR_DESCRIPTIONS: usize = 500;
const ROOM_FOR_PRESETS: usize = 200;
const ROOM_FOR_PARAMETERS: usize = 1000;

pub struct Tool {
    pub name: &'static str,
    pub schema: Bytes,
}

/// `draw_picture` is there even with no workflow, so that asking for a picture brings the reason why there is none.
pub(super) fn tools(snapshot: &CatalogSnapshot, instructions: &str) -> Vec<Tool> {
    let drawing: Vec<&Workflow> = snapshot.defaults_for(Kind::Draw).collect();
    // A model has no mask to give.
    let special = snapshot
        .defaults_for(Kind::Special)
        .filter(|workflow| !snapshot.is_default_edit(workflow));
    let editing: Vec<&Workflow> = snapshot.defaults_for(Kind::Edit).chain(special).collect();
    let names_of = |kind| {
        fitting(
            snapshot.presets_of(kind).map(|preset| preset.name.as_str()),
            ROOM_FOR_PRESETS,
        )
    };
    let characters = descriptions::characters(&names_of(PresetKind::Character));
    let styles = names_of(PresetKind::Style);
    let with_style = |mut properties: Map<String, Value>| {
        if !styles.is_empty() {
            // No enum: a small model that is shown one picks from it every time.
            properties.insert(
                "style".into(),
                property("string", &descriptions::style(&styles)),
            );
        }
        properties
    };
    let redraw = if editing.is_empty() {
        descriptions::REDRAW
    } else {
        ""
    };
    let mut tools = vec![tool(
        descriptions::DRAW_NAME,
        &[descriptions::DRAW, redraw, &characters, instructions],
        descriptions::PROMPT,
        with_style(properties(&drawing, &Param::ALL, snapshot.limits)),
    )];
    if let Some(default) = editing.first() {
        // Every chat carries the schemas, so this one has only what matters in an edit.
        let mut properties = with_style(properties(
            &editing,
            &[Param::Denoise, Param::Seed],
            snapshot.limits,
        ));
        let takes_several = editing.iter().any(|workflow| workflow.slots().count() > 1);
        let several = if takes_several {
            descriptions::SEVERAL_PICTURES
        } else {
            ""
        };
        let picture = property("string", &[descriptions::PICTURE, several].concat());
        properties.shift_insert(0, "picture".into(), picture);
        let prompt = if default.follows_instructions() {
            descriptions::EDIT_INSTRUCTION
        } else {
            descriptions::EDIT_DESCRIPTION
        };
        tools.push(tool(
            descriptions::EDIT_NAME,
            &[descriptions::EDIT],
            prompt,
            properties,
        ));
    }
    tools
}

fn tool(
    name: &'static str,
    description: &[&str],
    prompt: &str,
    mut properties: Map<String, Value>,
) -> Tool {
    properties.shift_insert(0, "prompt".into(), property("string", prompt));
    let description: Vec<&str> = description
        .iter()
        .map(|part| part.trim())
        .filter(|part| !part.is_empty())
        .collect();
    let parameters = json!({"type": "object", "properties": properties, "required": ["prompt"]});
    let function =
        json!({"name": name, "description": description.join(" "), "parameters": parameters});
    Tool {
        name,
        schema: json!({"type": "function", "function": function})
            .to_string()
            .into(),
    }
}

fn property(kind: &str, description: &str) -> Value {
    json!({"type": kind, "description": description})
}

/// A text that must be one of `choices`, unless there are none.
fn choice_property(description: &str, choices: &[&str]) -> Value {
    let mut property = property("string", description);
    if !choices.is_empty() {
        property["enum"] = choices.into();
    }
    property
}

/// The first names that fit in `room`, each once.
fn fitting<'n>(names: impl Iterator<Item = &'n str>, mut room: usize) -> Vec<&'n str> {
    let mut kept = Vec::new();
    for name in names {
        // In the schema it has two quotes and a comma.
        let size = name.len() + 3;
        if !kept.contains(&name) && size <= room {
            room -= size;
            kept.push(name);
        }
    }
    kept
}

fn properties(workflows: &[&Workflow], offered: &[Param], limits: Limits) -> Map<String, Value> {
    let mut properties = Map::new();
    for &param in offered {
        let users: Vec<&Workflow> = workflows
            .iter()
            .copied()
            .filter(|workflow| workflow.uses(param))
            .collect();
        if let Some(property) = describe(param, &users, limits) {
            properties.insert(param.name().into(), labelled(property, users[0], workflows));
        }
    }
    let mut room = ROOM_FOR_PARAMETERS;
    for workflow in workflows {
        for (name, parameter) in &workflow.parameters {
            let property = labelled(describe_own(parameter), workflow, workflows);
            let size = name.len() + property.to_string().len();
            if size <= room && !properties.contains_key(name) {
                room -= size;
                properties.insert(name.clone(), property);
            }
        }
    }
    if let [default, _, ..] = workflows {
        let names = fitting(
            workflows.iter().map(|workflow| workflow.name.as_str()),
            ROOM_FOR_NAMES,
        );
        let described = workflows.iter().filter(|workflow| {
            !workflow.description.is_empty() && names.contains(&&*workflow.name)
        });
        let each = ROOM_FOR_DESCRIPTIONS / described.clone().count().max(1);
        let lines = described.map(|workflow| {
            shorten(
                &format!("{}: {}", workflow.name, workflow.description),
                each,
            )
        });
        let description =
            descriptions::workflow(&default.name, &lines.collect::<Vec<_>>().join("; "));
        properties.insert("workflow".into(), choice_property(&description, &names));
    }
    properties
}

/// The property with its workflow's name before its description, unless that workflow is the default.
fn labelled(mut property: Value, owner: &Workflow, workflows: &[&Workflow]) -> Value {
    if owner.name != workflows[0].name {
        property["description"] = format!(
            "For workflow {}: {}",
            owner.name,
            plain(&property["description"])
        )
        .into();
    }
    property
}

fn describe_own(parameter: &Parameter) -> Value {
    let text = descriptions::own(&parameter.description, &plain(&parameter.default));
    match &parameter.domain {
        Domain::Whole(least, most) => property("integer", &format!("{text} Range {least}-{most}.")),
        Domain::Number(least, most) => property("number", &format!("{text} Range {least}-{most}.")),
        Domain::Text => property("string", &text),
        Domain::Choice(choices) => {
            let choices: Vec<String> = choices.iter().map(plain).collect();
            choice_property(
                &text,
                &choices.iter().map(String::as_str).collect::<Vec<_>>(),
            )
        }
    }
}

/// The figures are those of the first workflow that uses the parameter.
fn describe(param: Param, users: &[&Workflow], limits: Limits) -> Option<Value> {
    let first = *users.first()?;
    let defaults = &first.defaults;
    let range = limits.range(param, first);
    let (width, height) = limits.fit(first, (defaults.width.into(), defaults.height.into()));
    let all = || {
        users
            .iter()
            .flat_map(|workflow| workflow.choices(param))
            .map(String::as_str)
    };
    let (short, long) = limits.fit(first, values::in_shape(first, 2.0, 3.0));
    Some(match param {
        Param::Prompt
        | Param::Image
        | Param::Image2
        | Param::Image3
        | Param::Image4
        | Param::Mask => return None,
        Param::Negative => property("string", descriptions::NEGATIVE),
        Param::Width => property("integer", &descriptions::width(width, short, long, range)),
        Param::Height => property("integer", &descriptions::height(height, range)),
        Param::Steps => property(
            "integer",
            &descriptions::steps(defaults.steps.min(range.1 as u32), range),
        ),
        Param::Cfg => property("number", &descriptions::cfg(defaults.cfg, range)),
        Param::Denoise => property("number", &descriptions::denoise(defaults.denoise, range)),
        Param::Seed => property("integer", descriptions::SEED),
        // No enum: a small model that is shown one picks from it every time.
        Param::Sampler => property("string", &descriptions::sampler(&defaults.sampler)),
        Param::Scheduler => property("string", &descriptions::scheduler(&defaults.scheduler)),
        Param::Model => {
            let default = first.default_model()?;
            let names = fitting(std::iter::once(default).chain(all()), ROOM_FOR_MODELS);
            if names.len() < 2 {
                return None;
            }
            let description = descriptions::model(default);
            // An enum of only some would make the others impossible where the server enforces it.
            if all().all(|name| names.contains(&name)) {
                choice_property(&description, &names)
            } else {
                let others = names[1..].join(", ");
                property("string", &format!("{description} Some others: {others}."))
            }
        }
    })
}
