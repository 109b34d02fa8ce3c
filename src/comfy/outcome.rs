//! Reads what ComfyUI says about a job.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Error;

/// A file of ComfyUI's, as `/view` wants it named.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct File {
    #[serde(alias = "name")]
    pub(super) filename: String,
    #[serde(default)]
    pub(super) subfolder: String,
    #[serde(rename = "type")]
    pub(super) kind: String,
}

pub(super) struct Outputs {
    pub(super) files: Vec<File>,
    /// Output nodes that did not run. They name the file of an earlier job, which may be gone or another by now.
    pub(super) cached: Vec<String>,
}

/// How a job ended.
pub(super) enum Outcome {
    Succeeded(Outputs),
    Failed(Error),
}

/// What ComfyUI says is wrong with a job.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{text}")]
pub struct Complaint {
    /// In ComfyUI's words, which may quote a node's inputs, and so a prompt.
    pub text: String,
    /// Only the node and the kind of fault.
    pub outline: String,
}

/// One line of at most 300 characters.
fn brief(text: &Value) -> String {
    let text = text.as_str().unwrap_or_default().trim();
    let line = text
        .split("Traceback")
        .next()
        .unwrap_or_default()
        .lines()
        .take(3)
        .collect::<Vec<_>>()
        .join(" ");
    line.chars().take(300).collect()
}

fn complaint(place: &str, error: &Value) -> Complaint {
    let reason = [brief(&error["message"]), brief(&error["details"])].join(": ");
    let reason = if error.is_string() {
        brief(error)
    } else {
        reason.trim_end_matches([':', ' ']).to_owned()
    };
    Complaint {
        text: format!("{place}{reason}"),
        outline: format!("{place}{}", brief(&error["type"])),
    }
}

/// Why `/prompt` refused. A 200 counts too when it lists a node: the job would run without the broken branch.
pub(super) fn rejection(reply: &Value) -> Option<Error> {
    let nodes = reply["node_errors"].as_object().into_iter().flatten();
    let of_nodes = nodes.take(3).map(|(node, fault)| {
        let place = format!("node {node} ({}): ", brief(&fault["class_type"]));
        complaint(&place, &fault["errors"][0])
    });
    of_nodes
        .reduce(|all, next| Complaint {
            text: format!("{}; {}", all.text, next.text),
            outline: format!("{}; {}", all.outline, next.outline),
        })
        .or_else(|| Some(complaint("", reply.get("error")?)))
        .map(Error::Rejected)
}

/// The end of a job, from its history entry. A failed job never becomes `completed`, so any status is final.
pub(super) fn read(entry: &Value) -> Option<Outcome> {
    let status = entry.get("status").filter(|status| status.is_object())?;
    let message = |kind: &str| {
        Some(
            &status["messages"]
                .as_array()?
                .iter()
                .find(|message| message[0] == kind)?[1],
        )
    };
    if message("execution_interrupted").is_some() {
        return Some(Outcome::Failed(Error::Interrupted));
    }
    if let Some(error) = message("execution_error") {
        return Some(Outcome::Failed(failure(error)));
    }
    if status["status_str"] == "error" {
        let text = "the job, and gave no reason";
        return Some(Outcome::Failed(Error::Failed(Complaint {
            text: text.into(),
            outline: text.into(),
        })));
    }
    let listed = entry["outputs"]
        .as_object()
        .into_iter()
        .flatten()
        .flat_map(|(node, output)| {
            let files = output["images"].as_array().into_iter().flatten();
            files.filter_map(move |file| Some((node, File::deserialize(file).ok()?)))
        });
    let (saved, previews): (Vec<_>, Vec<_>) = listed
        .filter(|(_, file)| file.kind != "input")
        .partition(|(_, file)| file.kind == "output");
    let (nodes, files): (Vec<&String>, Vec<File>) = if saved.is_empty() { previews } else { saved }
        .into_iter()
        .unzip();
    let skipped = message("execution_cached")
        .and_then(|cached| cached["nodes"].as_array())
        .into_iter()
        .flatten();
    let cached = skipped
        .filter_map(Value::as_str)
        .filter(|node| nodes.iter().any(|output| output == node));
    Some(if files.is_empty() {
        Outcome::Failed(Error::NoPicture)
    } else {
        Outcome::Succeeded(Outputs {
            cached: cached.map(str::to_owned).collect(),
            files,
        })
    })
}

fn failure(error: &Value) -> Error {
    // The type alone misses some: on a CPU or a Mac it is a plain RuntimeError.
    let text = format!("{} {}", error["exception_type"], error["exception_message"]).to_lowercase();
    if [
        "memoryerror",
        "out of memory",
        "can't allocate memory",
        "not enough memory",
        "alloc_failed",
    ]
    .iter()
    .any(|sign| text.contains(sign))
    {
        return Error::OutOfMemory;
    }
    let [node, class, kind, message] = [
        "node_id",
        "node_type",
        "exception_type",
        "exception_message",
    ]
    .map(|key| brief(&error[key]));
    let outline = format!("node {node} ({class}): {kind}");
    let text = if message.is_empty() {
        outline.clone()
    } else {
        format!("node {node} ({class}): {message}")
    };
    Error::Failed(Complaint { text, outline })
}
