//! The token counts of an answer that took several rounds.

use serde_json::Value;

/// A figure is summed over rounds if its name begins with one of these, in any of the APIs.
const SUMMED: [&str; 6] = [
    "completion",
    "output",
    "cost",
    "eval_",
    "total_duration",
    "load_duration",
];

/// What the upstream reported of its work, for one round or for all so far.
#[derive(Default)]
pub struct Usage {
    pub(super) tokens: Option<Value>,
    /// llama.cpp's speeds.
    pub(super) timings: Option<Value>,
    /// Whether the counts came in a chunk with no choices. Clients that did not ask for such a chunk may trip over it.
    pub(super) is_apart: bool,
    /// Whether zeros are to stand for counts that no model has given.
    pub(super) is_demanded: bool,
}

impl Usage {
    /// Makes sure that there will be counts, for a client that asked for them.
    pub fn demand(&mut self) {
        self.is_demanded = true;
    }

    /// Takes in a newer report of the same round.
    pub fn update(&mut self, newer: Self) {
        if newer.tokens.is_some() {
            self.tokens = newer.tokens;
            self.is_apart = newer.is_apart;
        }
        self.timings = newer.timings.or(self.timings.take());
    }

    /// Takes in a further round. Frontends read the prompt's count as the size of the context, so that is the last
    /// round's. What the model wrote, and what it cost, is summed.
    pub fn add_round(&mut self, mut round: Self) {
        if let (Some(Value::Object(earlier)), Some(Value::Object(tokens))) =
            (&self.tokens, &mut round.tokens)
        {
            for (key, value) in earlier
                .iter()
                .filter(|(key, _)| SUMMED.iter().any(|start| key.starts_with(start)))
            {
                add(tokens.entry(key).or_insert(Value::Null), value);
            }
            if let (Some(total), Some(written)) = (
                tokens.get_mut("total_tokens"),
                earlier
                    .get("completion_tokens")
                    .or(earlier.get("output_tokens")),
            ) {
                add(total, written);
            }
        }
        self.update(round);
    }
}

/// Adds every number in `more` to the number at the same place in `sum`.
fn add(sum: &mut Value, more: &Value) {
    match (sum, more) {
        (Value::Object(sum), Value::Object(more)) => {
            for (key, more) in more {
                add(sum.entry(key).or_insert(Value::Null), more);
            }
        }
        (sum @ Value::Number(_), Value::Number(more)) => {
            *sum = match (sum.as_u64(), more.as_u64()) {
                (Some(sum), Some(more)) => sum.saturating_add(more).into(),
                _ => (sum.as_f64().unwrap_or_default() + more.as_f64().unwrap_or_default()).into(),
            };
        }
        (sum @ Value::Null, more) => *sum = more.clone(),
        _ => {}
    }
}
