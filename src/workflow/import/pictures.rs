//! Finds the pictures that a graph starts from, and its mask.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};

use super::{Error, Proposal, trace};
use crate::workflow::{
    Graph, Param, fill,
    graph::{Input, link},
};

/// A loader whose title has this word keeps its picture.
const KEEP: &str = "fixed";

/// Node packs for API use have loaders that take a picture's data in place of its name.
fn takes_data(graph: &Graph, node: &str) -> bool {
    graph.class(node).ends_with("LoadImageBase64")
}

/// The picture that a node loads. None if it is no loader.
fn file<'g>(graph: &'g Graph, node: &str) -> Option<&'g str> {
    let file = graph.input(node, "image")?.as_str()?;
    if graph.class(node).replace(' ', "").starts_with("LoadImage") || takes_data(graph, node) {
        Some(file)
    } else {
        None
    }
}

/// Whether a link carries a loader's mask, or a picture that is only read as one.
fn is_for_mask(graph: &Graph, input: &Input) -> bool {
    link(input.value).is_some_and(|(loader, output)| {
        output == 1 || graph.class(loader) == "LoadImageMask" || input.class == "ImageToMask"
    })
}

/// The loaders in the order of their pictures. The source comes first, which is the one that the latent is made from.
/// The others go by the number of the input that they reach, and then by their place in a chain of references.
fn in_order<'g>(
    graph: &'g Graph,
    outputs: &'g [String],
    mut loaders: Vec<&'g str>,
) -> Vec<&'g str> {
    let nearest_first = graph.ancestors(outputs.iter().map(String::as_str));
    let distance: HashMap<&str, usize> = nearest_first.into_iter().zip(0..).collect();
    let latents = trace::first_passes(graph)
        .into_iter()
        .filter_map(|pass| graph.source(pass, "latent_image"));
    let in_latent: HashSet<&str> = graph.ancestors(latents).into_iter().collect();
    loaders.sort_by_cached_key(|loader| {
        let reached = graph.descendants(vec![loader]);
        let fed = graph.inputs().filter(|input| {
            input
                .source()
                .is_some_and(|source| reached.contains(source))
        });
        let number = fed
            .filter_map(|input| {
                input
                    .name
                    .rsplit_once("image")?
                    .1
                    .trim_start_matches('_')
                    .parse::<u32>()
                    .ok()
            })
            .max();
        (
            !in_latent.contains(loader),
            number,
            std::cmp::Reverse(distance.get(loader)),
        )
    });
    loaders
}

/// The loaders that may be given a placeholder: those that have none yet, and that the user does not want kept.
fn open_loaders<'g>(graph: &'g Graph, kept: &[String]) -> Result<Vec<&'g str>, Error> {
    const MOST_LOADERS: usize = 32;
    let is_named = |node: &str, name: &String| node == name || file(graph, node) == Some(name);
    let mut loaders: Vec<&str> = graph
        .nodes()
        .filter(|node| file(graph, node).is_some())
        .collect();
    if let Some(unknown) = kept
        .iter()
        .find(|name| !loaders.iter().any(|node| is_named(node, name)))
    {
        return Err(Error::NoSuchPicture(unknown.clone()));
    }
    loaders.retain(|node| {
        let is_kept = kept.iter().any(|name| is_named(node, name))
            || graph.title(node).to_lowercase().contains(KEEP);
        !is_kept && file(graph, node).and_then(fill::split).is_none()
    });
    loaders.truncate(MOST_LOADERS);
    Ok(loaders)
}

/// Each picture's file, and the loaders that are to share its slot.
fn by_picture(graph: &Graph, loaders: Vec<&str>) -> Vec<(String, Vec<String>)> {
    let mut files: Vec<(String, Vec<String>)> = Vec::new();
    for loader in loaders {
        let name = file(graph, loader).unwrap_or_default();
        // Branches that stand side by side often load one picture each for themselves.
        let is_apart = |other: &String| {
            graph
                .descendants(vec![other])
                .is_disjoint(&graph.descendants(vec![loader]))
        };
        match files
            .iter_mut()
            .find(|(other, nodes)| other == name && nodes.iter().all(is_apart))
        {
            Some((_, nodes)) => nodes.push(loader.into()),
            None => files.push((name.into(), vec![loader.into()])),
        }
    }
    files
}

impl Proposal {
    /// `kept` has the ids or the files of loaders to leave alone.
    pub(super) fn place_pictures(
        &mut self,
        outputs: &[String],
        kept: &[String],
    ) -> Result<(), Error> {
        let graph = &self.graph;
        let mut loaders = open_loaders(graph, kept)?;
        let uses = |loader: &str| {
            graph
                .inputs()
                .filter(|input| input.source() == Some(loader))
                .collect::<Vec<_>>()
        };
        let masked = loaders
            .iter()
            .find(|loader| uses(loader).iter().any(|input| is_for_mask(graph, input)));
        let masked = masked.map(|loader| loader.to_string());
        loaders.retain(|loader| !uses(loader).iter().all(|input| is_for_mask(graph, input)));
        let files = by_picture(graph, in_order(graph, outputs, loaders));
        match masked {
            // A graph that draws its own source was made with this mask, and no order could bring another.
            Some(loader) if files.is_empty() && !self.has(Param::Image) => {
                self.warn_of_own_picture(&loader)
            }
            Some(loader) => self.place_mask(&loader),
            None => {}
        }
        let free: Vec<Param> = Param::IMAGES
            .into_iter()
            .filter(|slot| !self.has(*slot))
            .collect();
        for (place, (name, nodes)) in files.into_iter().enumerate() {
            for node in nodes {
                match free.get(place) {
                    Some(slot) => {
                        self.load_from(*slot, &node);
                        self.changes.push(format!(
                            "node {node} takes {{{{{slot}}}}}; --keep-picture {node} would leave it with {name:?}"
                        ));
                    }
                    None => self.warn_of_own_picture(&node),
                }
            }
        }
        Ok(())
    }

    /// What fills a slot is a file's name, which a loader of base64 could not take.
    fn load_from(&mut self, slot: Param, loader: &str) {
        if takes_data(&self.graph, loader) {
            self.graph.0[loader]["class_type"] = "LoadImage".into();
        }
        self.graph.set(loader, "image", slot.placeholder().into());
    }

    fn warn_of_own_picture(&mut self, loader: &str) {
        let name = file(&self.graph, loader).unwrap_or_default();
        self.warnings.push(format!(
            "node {loader} still loads {name:?}, which must stay in ComfyUI's input folder"
        ));
    }

    /// In the editor a mask is painted onto the source. Ours is a file of its own, so it gets a loader of its own.
    fn place_mask(&mut self, loader: &str) {
        if self.has(Param::Mask) {
            return;
        }
        let id = format!("{loader}_mask");
        let node: Value = self.graph.0[loader].clone();
        let uses = self
            .graph
            .inputs()
            .filter(|input| is_for_mask(&self.graph, input));
        let uses = uses.filter_map(|input| {
            Some((
                trace::slot(input),
                link(input.value).filter(|(source, _)| *source == loader)?.1,
            ))
        });
        for ((consumer, name), output) in uses.collect::<Vec<_>>() {
            self.graph.set(&consumer, &name, json!([id, output]));
        }
        self.changes
            .push(format!("node {id} takes the mask that node {loader} had"));
        self.graph.0.insert(id.clone(), node);
        self.load_from(Param::Mask, &id);
    }
}
