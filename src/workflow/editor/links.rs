//! Follows a link back through all that exists only in the editor.

use serde_json::Value;

use super::{
    Converter, Error, MAX_DEPTH, boxes,
    file::{End, INPUTS, Mode, Node, Sheet, items},
};
use crate::workflow::class::types_fit;

/// A link that is longer than this is taken for a circle.
const MAX_HOPS: usize = 1024;

/// What an input gets from its link.
pub(super) enum Feed<'a> {
    /// An output of a node that ComfyUI runs.
    Node(String, usize),
    /// A primitive's value, which counts as if it were typed into the input's own box.
    Typed(&'a Value),
    /// The value in a box on the outside of a subgraph.
    Promoted(&'a Value),
    Nothing,
}

/// Whether the node only passes a link or a value on.
pub(super) fn is_wire(node: &Node) -> bool {
    matches!(
        node.class,
        "Reroute" | "Reroute (rgthree)" | "PrimitiveNode" | "SetNode" | "GetNode"
    )
}

/// The socket whose link a bypassed node passes on to one of its outputs.
fn bypass(node: &Node, output: usize, wanted: &str) -> Option<usize> {
    let own = node.saved["outputs"][output]["type"]
        .as_str()
        .unwrap_or_default();
    let fits = |link_type: &str| types_fit(link_type, own) && types_fit(link_type, wanted);
    let types = || node.sockets.iter().map(|socket| socket.link_type);
    if types().nth(output).is_some_and(fits) {
        return Some(output);
    }
    types()
        .position(|link_type| link_type == wanted)
        .or_else(|| types().position(fits))
}

impl<'a> Converter<'a> {
    /// What feeds the socket of `node` at `slot`.
    pub(super) fn follow(
        &self,
        mut scope: usize,
        node: &Node,
        slot: usize,
    ) -> Result<Feed<'a>, Error> {
        let wanted = node.sockets[slot].link_type;
        let mut from = self.scopes[scope].sheet.feeding(node, slot);
        // The outermost box on the way, which counts if the link leads nowhere.
        let mut promoted = None;
        for hop in 0.. {
            let Some(end) = from else { break };
            if hop == MAX_HOPS {
                return Err(Error::Circle(format!(
                    "{}{}",
                    self.scopes[scope].prefix, end.node
                )));
            }
            self.spend(1 + end.node.len())?;
            let here = &self.scopes[scope];
            if end.node == INPUTS
                && let Some((parent, instance)) = here.parent
            {
                promoted = self
                    .promoted(instance, here.sheet, end.slot, 0)?
                    .or(promoted);
                self.spend(instance.sockets.len())?;
                let name = here.sheet.inputs.get(end.slot);
                let slot = instance
                    .sockets
                    .iter()
                    .position(|socket| Some(&socket.name) == name);
                scope = parent;
                from = slot.and_then(|slot| self.scopes[parent].sheet.feeding(instance, slot));
                continue;
            }
            let Some(source) = here.sheet.node(&end.node) else {
                break;
            };
            match (source.mode, source.class) {
                (Mode::Muted, _) => break,
                (_, "PrimitiveNode") => {
                    return Ok(source.values().first().map_or(Feed::Nothing, Feed::Typed));
                }
                (_, "GetNode") => (scope, from) = self.variable(scope, source.variable())?,
                _ if is_wire(source) => from = here.sheet.feeding(source, 0),
                (Mode::Bypassed, _) => {
                    self.spend(source.sockets.len())?;
                    from = bypass(source, end.slot, wanted)
                        .and_then(|slot| here.sheet.feeding(source, slot));
                }
                (Mode::Active, _) => {
                    let Some(&child) = here.children.get(source.id.as_str()) else {
                        return Ok(Feed::Node(
                            format!("{}{}", here.prefix, source.id),
                            end.slot,
                        ));
                    };
                    scope = child;
                    from = self.scopes[child].sheet.output(end.slot);
                }
            }
        }
        Ok(promoted.map_or(Feed::Nothing, Feed::Promoted))
    }

    /// What feeds the SetNode of this name, and its scope. It may stand in an enclosing graph.
    fn variable(&self, mut scope: usize, name: &str) -> Result<(usize, Option<&'a End>), Error> {
        loop {
            self.spend(name.len())?;
            let here = &self.scopes[scope];
            match (here.sheet.setter(name), here.parent) {
                (Some(setter), _) => return Ok((scope, here.sheet.feeding(setter, 0))),
                (None, Some((parent, _))) => scope = parent,
                (None, None) => return Ok((scope, None)),
            }
        }
    }

    /// The value that a use of a subgraph has for one of its inputs: its own, or else that of the first box inside.
    fn promoted(
        &self,
        instance: &Node<'a>,
        sheet: &'a Sheet<'a>,
        slot: usize,
        depth: usize,
    ) -> Result<Option<&'a Value>, Error> {
        let Some(inner) = self.first_box(sheet, slot, depth)? else {
            return Ok(None);
        };
        let name = sheet.inputs.get(slot).copied().unwrap_or_default();
        let proxies = items(&instance.saved["properties"]["proxyWidgets"]);
        self.spend(proxies.len() + name.len())?;
        // Its values follow the list of proxies if it has one, and else those inputs that have a box.
        let place = if proxies.is_empty() {
            let mut earlier_boxes = 0;
            for earlier in 0..slot {
                earlier_boxes += usize::from(self.first_box(sheet, earlier, depth)?.is_some());
            }
            Some(earlier_boxes)
        } else {
            proxies
                .iter()
                .position(|proxy| proxy[0] == "-1" && proxy[1] == name)
        };
        let own = instance
            .named_value(name)
            .or(place.and_then(|place| instance.values().get(place)));
        Ok(own.filter(|value| !value.is_null()).or(Some(inner)))
    }

    /// The value of the first box that one of a subgraph's inputs is linked to.
    fn first_box(
        &self,
        sheet: &'a Sheet<'a>,
        slot: usize,
        depth: usize,
    ) -> Result<Option<&'a Value>, Error> {
        if depth > MAX_DEPTH {
            return Err(Error::TooDeep(sheet.name.into()));
        }
        self.spend(1)?;
        for target in sheet.targets(slot) {
            self.spend(1 + target.node.len())?;
            let Some(node) = sheet.node(&target.node) else {
                continue;
            };
            let Some(socket) = node.sockets.get(target.slot) else {
                continue;
            };
            self.spend(node.class.len() + node.values().len())?;
            let value = match (
                self.subgraphs.get(node.class),
                self.installed.class(node.class),
            ) {
                (Some(inner), _) => {
                    self.spend(inner.inputs.len())?;
                    match inner.inputs.iter().position(|name| *name == socket.name) {
                        Some(slot) => self.promoted(node, inner, slot, depth + 1)?,
                        None => None,
                    }
                }
                (None, Some(class)) => {
                    let boxes = boxes::read(node, class);
                    boxes
                        .iter()
                        .find(|boxed| boxed.name == socket.name)
                        .map(|boxed| boxed.value)
                }
                // A node that ComfyUI lacks is of no use, but its box still has a place among the subgraph's values.
                (None, None) => node.saved["inputs"][target.slot].get("widget"),
            };
            if value.is_some() {
                return Ok(value);
            }
        }
        Ok(None)
    }
}
