//! The tools' schemas, built from the workflows. They use only the keywords that every server takes.

use bytes::Bytes;
use serde_json::{Map, Value, json};

use super::settings::{self, range};
use crate::{
    wording::{shorten, tool as descriptions},
    workflow::{Param, Purpose, Workflow},
};

/// The lists' shares of a schema of about 3 KB. What does not fit can still be asked for by name.
const ROOM_FOR_MODELS: usize = 400;
const ROOM_FOR_NAMES: usize = 300;
const ROOM_FOR_DESCRIPTIONS: usize = 500;

pub struct Tool {
    pub name: &'static str,
    pub schema: Bytes,
}

/// `draw_picture` is there even with no workflow, so that asking for a picture brings the reason why there is none.
pub(super) fn tools(workflows: &[Workflow], instructions: &str) -> Vec<Tool> {
    let (editing, drawing): (Vec<&Workflow>, Vec<&Workflow>) = workflows
        .iter()
        .partition(|workflow| workflow.purpose() == Purpose::Edit);
    let redraw = if editing.is_empty() {
        descriptions::REDRAW
    } else {
        ""
    };
    let mut tools = vec![tool(
        descriptions::DRAW_NAME,
        &[descriptions::DRAW, redraw, instructions],
        descriptions::PROMPT,
        properties(&drawing, &Param::ALL),
    )];
    if let Some(default) = editing.first() {
        // Every chat carries the schemas, so this one has only what matters in an edit.
        let mut properties = properties(&editing, &[Param::Denoise, Param::Seed]);
        properties.shift_insert(
            0,
            "picture".into(),
            property("string", descriptions::PICTURE, &[]),
        );
        let prompt = if default.uses(Param::Denoise) {
            descriptions::EDIT_DESCRIPTION
        } else {
            descriptions::EDIT_INSTRUCTION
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
    properties.shift_insert(0, "prompt".into(), property("string", prompt, &[]));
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

fn property(kind: &str, description: &str, choices: &[&str]) -> Value {
    let mut property = json!({"type": kind, "description": description});
    if !choices.is_empty() {
        property["enum"] = choices.into();
    }
    property
}

/// The first names that fit in `room`, each once.
fn fitting<'n>(names: impl Iterator<Item = &'n str>, mut room: usize) -> Vec<&'n str> {
    let mut kept = Vec::new();
    for name in names {
        if !kept.contains(&name) && name.len() + 3 <= room {
            room -= name.len() + 3;
            kept.push(name);
        }
    }
    kept
}

fn properties(workflows: &[&Workflow], offered: &[Param]) -> Map<String, Value> {
    let mut properties = Map::new();
    for &param in offered {
        let users: Vec<&Workflow> = workflows
            .iter()
            .copied()
            .filter(|workflow| workflow.uses(param))
            .collect();
        let Some(mut property) = describe(param, &users) else {
            continue;
        };
        if let Some(first) = users
            .first()
            .filter(|first| first.name != workflows[0].name)
        {
            property["description"] = format!(
                "For workflow {}: {}",
                first.name,
                property["description"].as_str().unwrap_or_default()
            )
            .into();
        }
        properties.insert(param.name().into(), property);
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
        properties.insert("workflow".into(), property("string", &description, &names));
    }
    properties
}

/// The figures are those of the first workflow that uses the parameter.
fn describe(param: Param, users: &[&Workflow]) -> Option<Value> {
    let first = *users.first()?;
    let defaults = &first.defaults;
    let range = range(param, first);
    let all = || {
        users
            .iter()
            .flat_map(|workflow| workflow.choices(param))
            .map(String::as_str)
    };
    let (short, long) = settings::size_for(first, 2.0, 3.0);
    Some(match param {
        Param::Prompt | Param::Image => return None,
        Param::Negative => property("string", &descriptions::negative(&defaults.negative), &[]),
        Param::Width => property(
            "integer",
            &descriptions::width(defaults.width, short, long, range),
            &[],
        ),
        Param::Height => property(
            "integer",
            &descriptions::height(defaults.height, range),
            &[],
        ),
        Param::Steps => property("integer", &descriptions::steps(defaults.steps, range), &[]),
        Param::Cfg => property("number", &descriptions::cfg(defaults.cfg, range), &[]),
        Param::Denoise => property(
            "number",
            &descriptions::denoise(defaults.denoise, range),
            &[],
        ),
        Param::Seed => property("integer", descriptions::SEED, &[]),
        // No enum: a small model that is shown one picks from it every time.
        Param::Sampler => property("string", &descriptions::sampler(&defaults.sampler), &[]),
        Param::Scheduler => property("string", &descriptions::scheduler(&defaults.scheduler), &[]),
        Param::Model => {
            let default = first.default_model()?;
            let names = fitting(std::iter::once(default).chain(all()), ROOM_FOR_MODELS);
            if names.len() < 2 {
                return None;
            }
            // An enum of only some would make the others impossible where the server enforces it.
            match all().all(|name| names.contains(&name)) {
                true => property("string", &descriptions::model(default), &names),
                false => property(
                    "string",
                    &format!(
                        "{} Some others: {}.",
                        descriptions::model(default),
                        names[1..].join(", ")
                    ),
                    &[],
                ),
            }
        }
    })
}
