//! Turns a recipe into a graph and its files, before the drawing waits for the GPU.

use super::{
    Commission, Error,
    preset::read_picture,
    recipe::{Filling, Recipe},
};
use crate::{
    comfy::Comfy,
    pictures::{self, Picture, source},
    tasks::blocking,
    workflow::{Graph, Installed, Param, Workflow, lora, ours::bases, slots},
};

/// What every try of one drawing has in common.
pub(super) struct Ingredients {
    /// With the LoRAs, and without the slots that stay empty. Its placeholders are not filled yet.
    pub graph: Graph,
    pub uploads: Vec<(Param, Picture)>,
}

fn invalid(why: pictures::Error) -> Error {
    Error::Invalid(why.to_string())
}

/// The picture for each slot that the recipe fills, and then the mask if the workflow takes one and there is one.
async fn uploads(
    recipe: &Recipe,
    workflow: &Workflow,
    commission: &Commission,
) -> Result<Vec<(Param, Picture)>, Error> {
    let mut uploads = Vec::new();
    for (slot, filling) in &recipe.fillings {
        let picture = match filling.clone() {
            Filling::Source(place) => commission.sources[place].picture.clone(),
            Filling::Reference(path) => blocking(move || read_picture(&path))
                .await
                .map_err(Error::Invalid)?,
        };
        let picture = picture.process(source::on_a_ground).await;
        uploads.push((*slot, picture.map_err(invalid)?));
    }
    if workflow.uses(Param::Mask)
        && let Some((_, edited)) = uploads.first()
    {
        let mask = mask(commission.mask.clone(), edited.clone())
            .await
            .map_err(invalid)?;
        uploads.extend(mask.map(|mask| (Param::Mask, mask)));
    }
    Ok(uploads)
}

/// The mask that was given, or else the edited picture's transparent part, if it has one.
async fn mask(given: Option<Picture>, edited: Picture) -> Result<Option<Picture>, pictures::Error> {
    let Some(given) = given else {
        return edited
            .process(|edited| source::transparent_part(&edited))
            .await;
    };
    let size = edited.size;
    let mask = given
        .process(move |given| source::mask(&given, size))
        .await?;
    Ok(Some(mask))
}

impl Ingredients {
    pub(super) async fn gather(
        recipe: &Recipe,
        workflow: &Workflow,
        commission: &Commission,
        installed: Option<&Installed>,
    ) -> Result<Self, Error> {
        let uploads = uploads(recipe, workflow, commission).await?;
        let name = &workflow.name;
        let mut graph = workflow.graph.clone();
        let is_empty = |slot: &Param| {
            slot.is_picture()
                && workflow.uses(*slot)
                && !uploads.iter().any(|(filled, _)| filled == slot)
        };
        for slot in Param::ALL.into_iter().rev().filter(is_empty) {
            let needed = if slot == Param::Mask {
                "a mask"
            } else {
                "more pictures"
            };
            let without = installed.and_then(|installed| slots::without(graph, slot, installed));
            graph = without.ok_or_else(|| {
                Error::Invalid(format!(
                    "the workflow {name} needs {needed}, for its {}",
                    slot.placeholder()
                ))
            })?;
        }
        for wanted in &recipe.making.loras {
            let no_model = || {
                Error::Invalid(format!(
                    "the workflow {name} has no model that a LoRA could be loaded into"
                ))
            };
            graph = lora::load(graph, wanted).ok_or_else(no_model)?;
        }
        Ok(Self { graph, uploads })
    }
}

/// A remark on each LoRA whose metadata names another base model than the recipe's.
pub(super) async fn foreign_loras(
    recipe: &Recipe,
    comfy: &Comfy,
    installed: Option<&Installed>,
) -> Vec<String> {
    let model = recipe.making.checkpoint.as_deref();
    let mut remarks = Vec::new();
    let Some((model, base)) =
        model.and_then(|model| Some((model, bases::of_model(model, installed?)?)))
    else {
        return remarks;
    };
    for lora in &recipe.making.loras {
        let metadata = comfy
            .metadata("loras", &lora.name)
            .await
            .unwrap_or_default();
        if let Some(other) = bases::of_lora(&metadata).filter(|other| *other != base) {
            remarks.push(format!("the LoRA {} was made for {other} and {model} is {base}, so it will have had no effect", lora.name));
        }
    }
    remarks
}
