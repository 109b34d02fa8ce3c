//! Which workflow draws an order.

use super::{Cast, Notes, Outline, Terms};
use crate::{
    draw::{CatalogSnapshot, Error, Writer, names},
    workflow::{Kind, Param, Purpose, Workflow},
};

/// A person's choice comes first, then a preset's, then the model's, and then the default.
pub(super) fn choose<'s>(
    snapshot: &'s CatalogSnapshot,
    terms: &Terms,
    cast: &Cast,
    notes: &mut Notes,
) -> Result<&'s Workflow, Error> {
    let order = terms.order;
    let kind = match (terms.sources.is_empty(), terms.has_mask) {
        (true, _) => Kind::Draw,
        (false, false) => Kind::Edit,
        (false, true) => Kind::MaskedEdit,
    };
    let is_named_outright = order.workflow.is_some() && order.writer != Writer::Model;
    if kind == Kind::Draw
        && !is_named_outright
        && let Some(workflow) = of_presets(snapshot, cast, notes)?
    {
        return Ok(workflow);
    }
    if let Some(name) = &order.workflow {
        match named(snapshot, name, kind, order.writer) {
            Ok(workflow) => return Ok(workflow),
            Err(problem) => notes.cannot(problem)?,
        }
    }
    best_default(snapshot, terms, kind)
}

/// Of the workflows that can be the default for `kind`, the first that suits the order's model and pictures.
fn best_default<'s>(
    snapshot: &'s CatalogSnapshot,
    terms: &Terms,
    kind: Kind,
) -> Result<&'s Workflow, Error> {
    let order = terms.order;
    let mut candidates: Vec<&Workflow> = snapshot.defaults_for(kind).collect();
    // A checkpoint runs only in a workflow of its own family.
    if let Some(model) = &order.model {
        let mut all: Vec<String> = candidates
            .iter()
            .flat_map(|workflow| workflow.models())
            .map(str::to_owned)
            .collect();
        all.sort();
        all.dedup();
        let meant = names::choice(&all, model);
        if meant.is_none() && order.writer == Writer::Person && snapshot.installed.is_some() {
            let what = if kind == Kind::Draw {
                "model"
            } else {
                "model for such an edit called"
            };
            return Err(Error::Invalid(names::unknown(
                what,
                model,
                all.iter().map(String::as_str),
            )));
        }
        prefer(&mut candidates, |workflow| {
            workflow
                .models()
                .any(|own| meant.is_some_and(|meant| meant == own))
        });
    }
    if !candidates
        .first()
        .is_some_and(|first| snapshot.is_default_edit(first))
    {
        prefer(&mut candidates, |workflow| workflow.kind() != Kind::Guided);
        prefer(&mut candidates, |workflow| {
            workflow.slots().count() >= terms.sources.len()
        });
        let follows_instructions = kind == Kind::Edit
            && candidates
                .first()
                .is_some_and(|first| first.follows_instructions());
        if !follows_instructions && let Some(source) = terms.sources.last() {
            prefer(&mut candidates, |workflow| is_of_family(workflow, source));
        }
    }
    candidates
        .first()
        .copied()
        .ok_or_else(|| Error::NoWorkflow(snapshot.why_none(kind)))
}

/// Keeps the workflows that pass `test`, unless none does.
fn prefer(workflows: &mut Vec<&Workflow>, test: impl Fn(&Workflow) -> bool) {
    if workflows.iter().any(|workflow| test(workflow)) {
        workflows.retain(|workflow| test(workflow));
    }
}

/// The names of a family's workflows for edits end in these.
const EDIT_ENDINGS: [&str; 2] = ["-edit", "-inpaint"];

/// Whether the workflow shares its family or its checkpoint with the one that drew the source.
fn is_of_family(workflow: &Workflow, source: &Outline) -> bool {
    let family = |name: &str| {
        EDIT_ENDINGS
            .iter()
            .fold(name, |name, ending| name.trim_end_matches(ending))
            .to_lowercase()
    };
    let has_checkpoint = |checkpoint: &str| {
        if workflow.is_ours() {
            workflow.models().any(|model| model == checkpoint)
        } else {
            workflow.main_model() == Some(checkpoint)
        }
    };
    source
        .workflow
        .as_deref()
        .is_some_and(|drew| family(drew) == family(&workflow.name))
        || source.checkpoint.as_deref().is_some_and(has_checkpoint)
}

/// The workflow that the first preset to name one wants. A later preset that wants another gets a remark.
fn of_presets<'s>(
    snapshot: &'s CatalogSnapshot,
    cast: &Cast,
    notes: &mut Notes,
) -> Result<Option<&'s Workflow>, Error> {
    let mut wishes = cast
        .presets()
        .filter_map(|preset| Some((&preset.name, preset.workflow.as_deref()?)));
    let Some((preset, name)) = wishes.next() else {
        return Ok(None);
    };
    let missing = || {
        Error::Invalid(format!(
            "the preset {preset} wants the workflow {name:?}, which is not on offer"
        ))
    };
    let workflow = snapshot.named(name).ok_or_else(missing)?;
    for (other, wish) in wishes.filter(|(_, wish)| !workflow.is_named(wish)) {
        notes.remarks.push(format!(
            "{other} was drawn with the workflow {name} of {preset}, and not with {wish}"
        ));
    }
    Ok(Some(workflow))
}

/// A person gets the very workflow that they name. For a model or a program, `sdxl` may also mean `sdxl-edit`.
fn named<'s>(
    snapshot: &'s CatalogSnapshot,
    name: &str,
    kind: Kind,
    writer: Writer,
) -> Result<&'s Workflow, String> {
    let suits = |workflow: &&Workflow| match kind {
        Kind::MaskedEdit => workflow.uses(Param::Mask),
        _ if writer == Writer::Person => true,
        Kind::Draw => workflow.purpose() == Purpose::Draw,
        Kind::Edit | Kind::Guided | Kind::Special => workflow.purpose() == Purpose::Edit,
    };
    let endings = if writer == Writer::Person {
        &[][..]
    } else {
        &EDIT_ENDINGS
    };
    let names = [""]
        .iter()
        .chain(endings)
        .map(|ending| format!("{name}{ending}"));
    if let Some(workflow) = names.filter_map(|name| snapshot.named(&name)).find(suits) {
        return Ok(workflow);
    }
    let others = snapshot
        .workflows
        .iter()
        .filter(suits)
        .map(|workflow| workflow.name.as_str());
    let what = if kind == Kind::MaskedEdit {
        "workflow for masks"
    } else {
        "workflow"
    };
    Err(names::unknown(what, name, others))
}
