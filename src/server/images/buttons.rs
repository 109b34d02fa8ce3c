//! What frontends' own image buttons send. They fill in SD 1.5's settings whether or not their user has chosen them, and
//! those ruin the pictures of any newer model. So a frontend's untouched defaults stand for the workflow's own.

use serde_json::Value;

use crate::draw::{Arguments, as_text};

/// stable-diffusion.cpp's names for samplers and schedulers, each with ComfyUI's.
const RENAMED: [(&str, &str); 6] = [
    ("euler_a", "euler_ancestral"),
    ("dpm2", "dpm_2"),
    ("dpm++2s_a", "dpmpp_2s_ancestral"),
    ("dpm++2m", "dpmpp_2m"),
    ("ddim_trailing", "ddim"),
    ("discrete", "normal"),
];

/// The fields of `txt2img` that an order has under another name.
pub(super) const TXT2IMG_FIELDS: [(&str, &str); 3] = [
    ("cfg_scale", "cfg"),
    ("sampler_name", "sampler"),
    ("batch_size", "n"),
];

/// A group of fields with their default values. It is dropped only if every field in it still has its default.
type Defaults = &'static [(&'static str, &'static str)];

const OPEN_WEBUI: [Defaults; 1] = [&[("size", "512x512")]];
const SILLYTAVERN: [Defaults; 4] = [
    &[("width", "512"), ("height", "512")],
    &[("steps", "20"), ("cfg", "7")],
    &[("sampler", "DDIM")],
    &[("scheduler", "normal")],
];

/// Whose button has sent a request.
#[derive(Clone, Copy)]
pub(super) enum Button {
    OpenWebUi,
    SillyTavern,
}

impl Button {
    /// Takes the button's untouched defaults out of `fields`, and returns a warning that names them, if it had any.
    pub(super) fn drop_defaults(self, fields: &mut Arguments) -> Option<String> {
        let groups: &[Defaults] = match self {
            Self::OpenWebUi => &OPEN_WEBUI,
            Self::SillyTavern => &SILLYTAVERN,
        };
        let mut dropped = Vec::new();
        for group in groups {
            if group
                .iter()
                .all(|(name, value)| fields.get(*name).and_then(as_text).as_deref() == Some(value))
            {
                fields.retain(|name, _| group.iter().all(|(default, _)| name != default));
                dropped.extend(group.iter().map(|(name, value)| format!("{name} {value}")));
            }
        }
        if dropped.is_empty() {
            return None;
        }
        Some(format!(
            "the workflow's own settings stand in for the frontend's defaults: {}",
            dropped.join(", ")
        ))
    }
}

/// Gives the fields of `txt2img` the names that an order has.
pub(super) fn rename_txt2img(fields: &mut Arguments) {
    for (theirs, ours) in TXT2IMG_FIELDS {
        if let Some(value) = fields.remove(theirs) {
            fields.insert(ours.into(), value);
        }
    }
}

/// Gives the sampler and the scheduler the names that ComfyUI has.
pub(super) fn rename_sampling(fields: &mut Arguments) {
    for name in ["sampler", "scheduler"] {
        if let Some(value) = fields.get_mut(name)
            && let Some((_, ours)) = RENAMED.iter().find(|(theirs, _)| value == theirs)
        {
            *value = Value::from(*ours);
        }
    }
}
