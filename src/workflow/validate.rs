//! Finds what would make ComfyUI refuse a graph, by the rules of its own validation.

use std::{collections::HashMap, fmt};

use serde_json::Value;

use super::{
    Graph, Installed,
    class::{Entry, Port, types_fit},
    fill,
    graph::link,
    plain,
};

/// Why ComfyUI would refuse a graph. It reads as a sentence, with the remedy.
#[derive(Debug, PartialEq)]
pub struct Flaw {
    pub(super) node: String,
    class: String,
    pub(super) cause: Cause,
}

#[derive(Debug, PartialEq)]
pub(super) enum Cause {
    UnknownClass,
    /// The node depends on its own result.
    Cycle,
    MissingInput(String),
    DeadLink {
        input: String,
        source: String,
    },
    WrongType {
        input: String,
        given: String,
        wanted: String,
    },
    /// Most often a model file that is not installed.
    NotAChoice {
        input: String,
        value: String,
    },
    BadNumber {
        input: String,
        value: String,
    },
}

impl Cause {
    /// Whether the graph is wrong in itself, whatever is installed.
    pub(super) fn is_broken_wiring(&self) -> bool {
        matches!(
            self,
            Self::Cycle | Self::MissingInput(_) | Self::DeadLink { .. }
        )
    }
}

impl fmt::Display for Flaw {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { node, class, cause } = self;
        write!(f, "node {node}: ")?;
        match cause {
            Cause::UnknownClass if class.contains("GGUF") => {
                write!(f, "ComfyUI has no {class}; install ComfyUI-GGUF")
            }
            Cause::UnknownClass => write!(
                f,
                "ComfyUI has no {class}; update ComfyUI, or install the custom node"
            ),
            Cause::Cycle => write!(
                f,
                "{class} depends on its own result; remove a link of that circle"
            ),
            Cause::MissingInput(input) => write!(
                f,
                "{class} needs the input {input}; connect it, or give it a value"
            ),
            Cause::DeadLink { input, source } => {
                write!(
                    f,
                    "{input} is linked to {source}, which does not exist; connect it to something else"
                )
            }
            Cause::WrongType {
                input,
                given,
                wanted,
            } => {
                write!(
                    f,
                    "{input} takes {wanted} and is linked to {given}; connect it to something else"
                )
            }
            Cause::NotAChoice { input, value } => {
                write!(
                    f,
                    "ComfyUI has no {input} {value:?}; install it, or name one that it has"
                )
            }
            Cause::BadNumber { input, value } => {
                write!(f, "{class} does not take {value} for {input}; change it")
            }
        }
    }
}

/// ComfyUI wants to know every node's class, and looks at the inputs of only those nodes that an output depends on.
/// An input that still holds a placeholder is taken to be right.
pub(super) fn flaws(graph: &Graph, installed: &Installed) -> Vec<Flaw> {
    let mut found: Vec<(&str, Cause)> = Vec::new();
    let mut outputs = Vec::new();
    for node in graph.nodes() {
        match installed.class(graph.class(node)) {
            None => found.push((node, Cause::UnknownClass)),
            Some(class) if class.is_output => outputs.push(node),
            Some(_) => {}
        }
    }
    let live = graph.ancestors(outputs);
    let cycle = cycle(graph, &live);
    for node in live {
        let Some(class) = installed.class(graph.class(node)) else {
            continue;
        };
        let inspection = Inspection {
            graph,
            installed,
            node,
        };
        found.extend(
            inspection
                .causes("", &class.inputs)
                .into_iter()
                .map(|cause| (node, cause)),
        );
    }
    let flaw = |(node, cause): (&str, Cause)| Flaw {
        node: node.into(),
        class: graph.class(node).into(),
        cause,
    };
    found.into_iter().map(flaw).chain(cycle).collect()
}

/// A node that depends on itself. Nodes that nothing depends on are peeled off; of what is left, each is needed by
/// another, so following those others long enough ends on a cycle.
pub(super) fn cycle(graph: &Graph, nodes: &[&str]) -> Option<Flaw> {
    let mut uses: HashMap<&str, usize> = nodes.iter().map(|node| (*node, 0)).collect();
    for source in nodes.iter().flat_map(|node| graph.sources(node)) {
        uses.entry(source).and_modify(|count| *count += 1);
    }
    let mut unused: Vec<&str> = nodes
        .iter()
        .copied()
        .filter(|node| uses[node] == 0)
        .collect();
    while let Some(node) = unused.pop() {
        uses.remove(node);
        for source in graph.sources(node) {
            if let Some(count) = uses.get_mut(source) {
                *count -= 1;
                if *count == 0 {
                    unused.push(source);
                }
            }
        }
    }
    let left = || nodes.iter().copied().filter(|node| uses.contains_key(node));
    let needed_by: HashMap<&str, &str> = left()
        .flat_map(|node| graph.sources(node).map(move |source| (source, node)))
        .collect();
    let node = std::iter::successors(left().next(), |node| needed_by.get(node).copied())
        .nth(uses.len())?;
    Some(Flaw {
        node: node.into(),
        class: graph.class(node).into(),
        cause: Cause::Cycle,
    })
}

struct Inspection<'a> {
    graph: &'a Graph,
    installed: &'a Installed,
    node: &'a str,
}

impl Inspection<'_> {
    fn causes(&self, prefix: &str, ports: &[Port]) -> Vec<Cause> {
        let mut causes = Vec::new();
        for port in ports {
            let name = format!("{prefix}{}", port.name);
            match (self.graph.input(self.node, &name), &port.entry) {
                (_, Entry::Links(least)) => causes.extend(self.of_links(&name, port, *least)),
                (None, _) if port.is_required => causes.push(Cause::MissingInput(name)),
                (None, _) => {}
                (Some(value), _) => {
                    causes.extend(self.causes(&format!("{name}."), port.children(value)));
                    causes.extend(match link(value) {
                        Some(source) => self.of_link(name, &port.link_type, source),
                        None => self.of_value(name, port, value),
                    });
                }
            }
        }
        causes
    }

    fn of_links(&self, name: &str, port: &Port, least: usize) -> Vec<Cause> {
        let prefix = format!("{name}.");
        let given = || {
            self.graph
                .inputs_of(self.node)
                .filter(|input| input.name.starts_with(&prefix))
        };
        if port.is_required && given().count() < least {
            return vec![Cause::MissingInput(name.into())];
        }
        given()
            .filter_map(|input| self.of_link(input.name.into(), "", link(input.value)?))
            .collect()
    }

    fn of_link(&self, input: String, wanted: &str, (source, output): (&str, u64)) -> Option<Cause> {
        if !self.graph.has(source) {
            return Some(Cause::DeadLink {
                input,
                source: format!("node {source}"),
            });
        }
        let outputs = &self.installed.class(self.graph.class(source))?.outputs;
        // Some packs' nodes have as many outputs as are asked for, and list only one that stands for any type.
        let any = outputs.last().filter(|last| *last == "*");
        match outputs.get(output as usize).or(any) {
            None => Some(Cause::DeadLink {
                input,
                source: format!("output {output} of node {source}"),
            }),
            Some(given) if types_fit(given, wanted) => None,
            Some(given) => Some(Cause::WrongType {
                input,
                given: given.clone(),
                wanted: wanted.into(),
            }),
        }
    }

    fn of_value(&self, input: String, port: &Port, value: &Value) -> Option<Cause> {
        if !fill::placeholders(value).is_empty() {
            return None;
        }
        let value = plain(value);
        match &port.entry {
            Entry::Number { least, most } => {
                let fits = value
                    .trim()
                    .parse()
                    .is_ok_and(|number| (*least..=*most).contains(&number));
                if fits {
                    None
                } else {
                    Some(Cause::BadNumber { input, value })
                }
            }
            // Its choices are typed into the node itself.
            Entry::Choice(_) if self.graph.class(self.node) == "CustomCombo" => None,
            // LoadImage lists only the top of its folder, and takes more than it lists.
            Entry::Choice(_) if input == "image" && value.contains(['/', '[']) => None,
            Entry::Choice(choices) if !choices.contains(&value) => {
                Some(Cause::NotAChoice { input, value })
            }
            Entry::Branches(branches) if !branches.iter().any(|(key, _)| *key == value) => {
                Some(Cause::NotAChoice { input, value })
            }
            _ => None,
        }
    }
}
