//! The converter against ComfyUI's own editor, on real files. `LIVE_PAIRS` names a folder with an `object_info.json`, and
//! for each `NAME.ui.json` the `NAME.api.json` that the editor exported from it.
#![allow(clippy::unwrap_used)]

use std::{collections::HashMap, fs, path::PathBuf};

use drawthru::workflow::{Graph, Installed, editor};
use serde_json::{Map, Value, json};

/// Numbers each distinct node by its class, its values and the numbers of its sources, since the editor changes ids.
#[derive(Default)]
struct Shapes(HashMap<String, usize>);

impl Shapes {
    fn of(&mut self, graph: &Graph, node: &str, seen: &mut HashMap<String, usize>) -> usize {
        if let Some(shape) = seen.get(node) {
            return *shape;
        }
        let mut inputs = Map::new();
        for input in graph.inputs_of(node) {
            let is_button = input.name.contains("Add Lora") || input.name.ends_with("HeaderWidget");
            let value = match (graph.source(node, input.name), input.value) {
                _ if is_button || input.name == "filename_prefix" => continue,
                (Some(source), link) => json!([self.of(graph, source, seen), link[1]]),
                // The editor would destroy a typed placeholder, and we keep it.
                (_, Value::String(text)) => text.replace("{{prompt}}", "prompt").into(),
                (_, Value::Number(number)) => number.as_f64().into(),
                (_, Value::Object(lora)) if lora.contains_key("lora") => {
                    json!([lora["on"], lora["lora"], lora["strength"]])
                }
                (_, value) => value.clone(),
            };
            inputs.insert(input.name.into(), value);
        }
        inputs.sort_keys();
        let next = self.0.len();
        let shape = *self
            .0
            .entry(json!([graph.class(node), inputs]).to_string())
            .or_insert(next);
        seen.insert(node.into(), shape);
        shape
    }

    /// The shapes of all that the nodes which save or preview a picture depend on.
    fn all(&mut self, graph: &Graph) -> Vec<usize> {
        let mut seen = HashMap::new();
        for node in graph
            .nodes()
            .filter(|node| graph.source(node, "images").is_some())
        {
            self.of(graph, node, &mut seen);
        }
        let mut shapes: Vec<usize> = seen.into_values().collect();
        shapes.sort_unstable();
        shapes
    }
}

#[test]
#[ignore = "needs LIVE_PAIRS"]
fn every_file_without_group_nodes_converts_to_the_editors_own_export() {
    let folder = PathBuf::from(std::env::var("LIVE_PAIRS").unwrap());
    let read = |name: &str| fs::read_to_string(folder.join(name)).unwrap();
    let installed = Installed::parse(read("object_info.json").as_bytes()).unwrap();
    let mut matched = 0;
    let mut differences = Vec::new();
    for file in folder.read_dir().unwrap() {
        let file = file.unwrap().file_name().into_string().unwrap();
        let Some(name) = file.strip_suffix(".ui.json") else {
            continue;
        };
        let ours = match editor::convert(
            &serde_json::from_str(&read(&file)).unwrap(),
            &installed,
            &Default::default(),
        ) {
            Err(editor::Error::GroupNode { .. }) => continue,
            converted => converted.unwrap().graph,
        };
        let mut shapes = Shapes::default();
        let theirs = shapes.all(&Graph::parse(&read(&format!("{name}.api.json"))).unwrap());
        let ours = shapes.all(&ours);
        let first_not_in = |these: &[usize], those: &[usize]| {
            let shape = these.iter().find(|shape| !those.contains(shape));
            shapes
                .0
                .iter()
                .find(|(_, number)| Some(*number) == shape)
                .map(|(node, _)| node)
        };
        if ours == theirs && !ours.is_empty() {
            matched += 1;
        } else {
            differences.push(format!(
                "{name}: {:?} for {:?}",
                first_not_in(&ours, &theirs),
                first_not_in(&theirs, &ours)
            ));
        }
    }
    println!("{matched} files match");
    assert!(
        matched > 0 && differences.is_empty(),
        "{}",
        differences.join("\n")
    );
}
