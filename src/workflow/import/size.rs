//! Finds the canvas, and every other size that must follow it.

use std::collections::HashSet;

use serde_json::Value;

use super::{
    Proposal,
    trace::{self, MAX_HOPS, Slot, constant},
};
use crate::workflow::{Graph, Param, graph::link};

const SIDES: [Param; 2] = [Param::Width, Param::Height];
/// What nodes put before "width" and "height".
const PREFIXES: [&str; 4] = ["", "empty_latent_", "resize_type.", "target_"];

/// Many sizes may come from one node, so only this many of its inputs are looked at.
const MOST_INPUTS: usize = 32;

/// The width and the height of one node.
#[derive(PartialEq)]
struct Size {
    /// Where each is written, which may be in a node that feeds this one.
    slots: [Slot; 2],
    sides: [f64; 2],
}

/// The size that a `ResolutionSelector` gives, from a ratio such as "16:9 (Widescreen)".
fn selected_side(graph: &Graph, (node, output): (&str, u64)) -> Option<f64> {
    let setting = |name| constant(graph, graph.input(node, name)?);
    let (wide, high) = setting("aspect_ratio")?
        .as_str()?
        .split(' ')
        .next()?
        .split_once(':')?;
    let ratio = wide.parse::<f64>().ok()? / high.parse::<f64>().ok()?;
    let share = if output == 0 { ratio } else { ratio.recip() };
    let side = 1024.0 * (setting("megapixels")?.as_f64()? * share).sqrt();
    let step = setting("multiple").and_then(Value::as_f64).unwrap_or(8.0);
    Some((side / step).round() * step)
}

/// The side that a node pack's chooser gives: from a choice such as "832 x 1216 (portrait)", or from its own boxes.
fn chosen_side(graph: &Graph, node: &str, side: Param) -> Option<f64> {
    let in_choice = graph.inputs_of(node).take(MOST_INPUTS).find_map(|input| {
        let (before, after) = input
            .value
            .as_str()
            .filter(|choice| choice.len() < 100)?
            .split_once(['x', '×'])?;
        let is_not_digit = |c: char| !c.is_ascii_digit();
        let width = before
            .trim_end()
            .rsplit(is_not_digit)
            .next()?
            .parse::<f64>()
            .ok()?;
        let height = after
            .trim_start()
            .split(is_not_digit)
            .next()?
            .parse::<f64>()
            .ok()?;
        Some(if side == Param::Width { width } else { height })
    });
    in_choice.or_else(|| graph.input(node, side.name())?.as_f64())
}

/// Where a side is written, and its value. It is followed through nodes that only round it. None if it is measured from a
/// picture, or computed otherwise.
fn origin(graph: &Graph, mut slot: Slot, side: Param) -> Option<(Slot, f64)> {
    for _ in 0..MAX_HOPS {
        let value = graph.input(&slot.0, &slot.1)?;
        if let Some(value) = constant(graph, value) {
            return Some((slot, trace::number(value)?));
        }
        let (node, output) = link(value)?;
        let mut links = graph
            .inputs_of(node)
            .take(MOST_INPUTS)
            .filter(|input| link(input.value).is_some());
        if let Some(selected) = selected_side(graph, (node, output)) {
            return Some((slot, selected));
        }
        match (links.next(), links.next()) {
            (None, _) => return Some((slot, chosen_side(graph, node, side)?)),
            (Some(only), None) if !only.name.contains("image") => slot = trace::slot(only),
            _ => return None,
        }
    }
    None
}

fn size_of(graph: &Graph, node: &str) -> Option<Size> {
    PREFIXES.iter().find_map(|prefix| {
        let written = |side: Param| origin(graph, (node.into(), format!("{prefix}{side}")), side);
        let (width_slot, width) = written(Param::Width)?;
        let (height_slot, height) = written(Param::Height)?;
        // 0 means "keep the shape", and small numbers are percentages.
        let is_size = [width, height]
            .iter()
            .all(|side| (16.0..=65536.0).contains(side));
        if !is_size || width_slot == height_slot {
            return None;
        }
        Some(Size {
            slots: [width_slot, height_slot],
            sides: [width, height],
        })
    })
}

/// Whether the node makes an empty picture for a pass to begin with.
fn is_canvas(graph: &Graph, node: &str) -> bool {
    let class = graph.class(node);
    (class.contains("Empty") && class.contains("Latent"))
        || graph.input(node, "empty_latent_width").is_some()
}

/// The largest canvas of the first passes. Failing that, whatever gives them a latent of a stated size.
fn canvas(graph: &Graph) -> Option<Size> {
    let first = trace::first_passes(graph);
    let candidates = if first.is_empty() {
        graph.nodes().collect()
    } else {
        graph.ancestors(first.iter().copied())
    };
    let canvases = candidates.into_iter().filter(|node| is_canvas(graph, node));
    let largest = canvases
        .filter_map(|node| size_of(graph, node))
        .max_by_key(|size| (size.sides[0] * size.sides[1]) as u64);
    let takes_no_picture = |node: &&str| {
        !graph
            .ancestors([*node])
            .iter()
            .any(|node| graph.class(node).starts_with("LoadImage"))
    };
    let mut latents = first
        .iter()
        .filter_map(|pass| graph.source(pass, "latent_image"))
        .filter(takes_no_picture);
    largest.or_else(|| latents.find_map(|node| size_of(graph, node)))
}

/// Whether the node marks a part of the canvas in pixels.
fn is_region(graph: &Graph, node: &str) -> bool {
    const REGIONS: [&str; 7] = [
        "ConditioningSetArea",
        "GLIGENTextBoxApply",
        "SolidMask",
        "MaskComposite",
        "LatentComposite",
        "LatentCompositeMasked",
        "LatentCrop",
    ];
    REGIONS.contains(&graph.class(node))
}

/// The nodes whose size must change with the canvas: other canvases, regions, schedules, and whatever scales a pass's result.
fn followers(graph: &Graph) -> Vec<&str> {
    let after_pass: HashSet<&str> = graph.descendants(trace::passes(graph));
    let follows = |node: &&str| {
        let class = graph.class(node).to_lowercase();
        let scales = class.contains("scale") || class.contains("resize");
        is_canvas(graph, node)
            || is_region(graph, node)
            || class.ends_with("scheduler")
            || class == "modelsamplingflux"
            || (scales && after_pass.contains(node))
    };
    graph.nodes().filter(follows).collect()
}

impl Proposal {
    pub(super) fn place_size(&mut self) {
        if self.has(Param::Width) || self.has(Param::Height) {
            return;
        }
        let Some(canvas) = canvas(&self.graph) else {
            if !self.has(Param::Image) {
                self.warnings.push(
                    "no size was placed, so the model cannot choose the picture's shape".into(),
                );
            }
            return;
        };
        let followers = followers(&self.graph)
            .into_iter()
            .filter_map(|node| size_of(&self.graph, node));
        let sizes: Vec<Size> = followers.collect();
        let regions: Vec<String> = self
            .graph
            .nodes()
            .filter(|node| is_region(&self.graph, node))
            .map(str::to_owned)
            .collect();
        for (axis, side) in SIDES.into_iter().enumerate() {
            self.defaults
                .insert(side, (canvas.sides[axis] as u32).into());
            for size in sizes.iter().chain([&canvas]) {
                let (node, name) = &size.slots[axis];
                let placeholder = side.scaled_placeholder(size.sides[axis] / canvas.sides[axis]);
                self.graph.set(node, name, placeholder.into());
            }
            let offset = ["x", "y"][axis];
            for node in &regions {
                let pixels = self
                    .value(&(node.clone(), offset.into()))
                    .and_then(trace::number);
                if let Some(pixels) = pixels.filter(|pixels| (1.0..=65536.0).contains(pixels)) {
                    self.graph.set(
                        node,
                        offset,
                        side.scaled_placeholder(pixels / canvas.sides[axis]).into(),
                    );
                }
            }
        }
    }
}
