//! Takes a slot for a picture out of a graph, when an order has no picture for it.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::{Graph, Installed, Param, class::Class, fill, graph::link};

/// For each output of a node that has lost an input, the link that can take its place: that of the input of the same
/// type and rank. This is what bypassing the node does in the editor.
fn bypass(graph: &Graph, node: &str, class: &Class, lost: &str) -> Option<Vec<Value>> {
    if graph.input(node, "latent_image").is_some() || class.is_output {
        return None;
    }
    let mut ports: Vec<_> = class
        .inputs
        .iter()
        .filter(|port| port.is_required && port.name != lost)
        .collect();
    let mut links = Vec::new();
    for output in &class.outputs {
        let port = ports.remove(ports.iter().position(|port| port.link_type == *output)?);
        links.push(
            graph
                .input(node, &port.name)
                .filter(|value| link(value).is_some())?
                .clone(),
        );
    }
    Some(links)
}

/// From the slot's loader forward, an optional input is disconnected, and a node that needs the picture is bypassed or
/// else removed. None if the result cannot do without it.
pub fn without(mut graph: Graph, slot: Param, installed: &Installed) -> Option<Graph> {
    let mut consumers: HashMap<String, Vec<(String, String)>> = HashMap::new();
    let mut lost = Vec::new();
    for input in graph.inputs() {
        if let Some(source) = input.source() {
            consumers
                .entry(source.into())
                .or_default()
                .push((input.node.into(), input.name.into()));
        } else if fill::has_placeholder(input.value, slot) {
            lost.push((input.node.to_owned(), input.name.to_owned()));
        }
    }
    let mut gone = HashSet::new();
    while let Some((node, input)) = lost.pop() {
        if gone.contains(&node) {
            continue;
        }
        let class = installed.class(graph.class(&node))?;
        // An input that the class does not list is one of a variable number, such as `images.image2`, and so is optional.
        if class.input(&input).is_none_or(|port| !port.is_required) {
            graph.remove(&node, &input);
            // A node that is left with no links and no boxes has nothing to give, and goes too.
            let is_idle = graph.sources(&node).next().is_none()
                && class.inputs.iter().all(|port| !port.has_box());
            if !is_idle {
                continue;
            }
        }
        if graph.input(&node, "latent_image").is_some() {
            return None;
        }
        let mut stand_ins = bypass(&graph, &node, class, &input).unwrap_or_default();
        if stand_ins
            .iter()
            .filter_map(link)
            .any(|(source, _)| gone.contains(source))
        {
            stand_ins.clear();
        }
        for (consumer, name) in consumers.remove(&node).unwrap_or_default() {
            let output = graph
                .input(&consumer, &name)
                .and_then(link)
                .map(|(_, output)| output as usize);
            match output.and_then(|output| stand_ins.get(output)) {
                Some(stand_in) => {
                    graph.set(&consumer, &name, stand_in.clone());
                    consumers
                        .entry(link(stand_in)?.0.into())
                        .or_default()
                        .push((consumer, name));
                }
                None => lost.push((consumer, name)),
            }
        }
        gone.insert(node);
    }
    graph.0.retain(|node, _| !gone.contains(node));
    let has_output = graph.nodes().any(|node| {
        installed
            .class(graph.class(node))
            .is_none_or(|class| class.is_output)
    });
    if has_output { Some(graph) } else { None }
}
