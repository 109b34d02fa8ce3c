//! Puts the user's own model files into a graph that names others: in another folder, another precision, or as GGUF.

use super::patterns::PATTERNS;
use crate::workflow::{
    Graph, Installed,
    graph::{Input, MODEL_INPUTS},
};

const ENDINGS: [&str; 7] = ["safetensors", "sft", "gguf", "ckpt", "pt", "pth", "bin"];
/// ComfyUI's loaders, and those of ComfyUI-GGUF that have the same inputs.
const GGUF_LOADERS: [(&str, &str); 5] = [
    ("UNETLoader", "UnetLoaderGGUF"),
    ("CLIPLoader", "CLIPLoaderGGUF"),
    ("DualCLIPLoader", "DualCLIPLoaderGGUF"),
    ("TripleCLIPLoader", "TripleCLIPLoaderGGUF"),
    ("QuadrupleCLIPLoader", "QuadrupleCLIPLoaderGGUF"),
];

/// What may stand in for a graph's diffusion model.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Latitude {
    /// Any of its family, by the patterns.
    Family,
    /// Only the same model.
    Precision,
}

fn file_name(path: &str) -> &str {
    path.rsplit(['/', '\\']).next().unwrap_or_default()
}

/// The name of a model file without its folder and its ending. None for any other text.
fn stem(path: &str) -> Option<&str> {
    let (stem, ending) = file_name(path).rsplit_once('.')?;
    if ENDINGS
        .iter()
        .any(|known| ending.eq_ignore_ascii_case(known))
    {
        Some(stem)
    } else {
        None
    }
}

fn is_gguf(file: &str) -> bool {
    file.to_lowercase().ends_with(".gguf")
}

/// Whether a word is a GGUF quantisation such as `q4` or `iq3`. All that follows one belongs to it.
fn is_quantisation(word: &str) -> bool {
    let level = word.trim_start_matches('i').strip_prefix('q');
    level.is_some_and(|level| level.len() == 1 && level.starts_with(|c: char| c.is_ascii_digit()))
}

/// A model's name without its precision: `krea2-turbo` for `Krea\Krea2_Turbo_fp8_scaled.safetensors`.
pub(super) fn model_name(file: &str) -> Option<String> {
    // ".i1" marks a GGUF file that was quantised with an importance matrix.
    let stem = stem(file)?.to_lowercase().replace(".i1", "");
    let mut words = Vec::new();
    for word in stem.split(['-', '_', ' ']) {
        let parts = word.split('.').filter(|part| {
            !PATTERNS
                .precisions
                .iter()
                .any(|precision| precision == part)
        });
        words.push(
            parts
                .take_while(|part| !is_quantisation(part))
                .collect::<Vec<_>>()
                .join("."),
        );
        if word.split('.').any(is_quantisation) {
            break;
        }
    }
    words.retain(|word| !word.is_empty());
    Some(words.join("-"))
}

/// What all files of one model have in common.
pub(super) fn identity(file: &str) -> Option<String> {
    Some(model_name(file)?.replace(['-', '.'], ""))
}

fn is_main(input: &Input) -> bool {
    MODEL_INPUTS.contains(&input.name)
}

/// The diffusion models and checkpoints that a graph names.
pub(super) fn main_models(graph: &Graph) -> impl Iterator<Item = &str> {
    graph
        .inputs()
        .filter(is_main)
        .filter_map(|input| input.value.as_str())
}

fn gguf_loader(class: &str) -> Option<&'static str> {
    GGUF_LOADERS
        .iter()
        .find(|(stock, _)| *stock == class)
        .map(|(_, gguf)| *gguf)
}

/// The files that an input could load, with either kind of loader.
pub(super) fn loadable<'i>(
    installed: &'i Installed,
    class: &str,
    input: &str,
) -> impl Iterator<Item = &'i String> + use<'i> {
    let stock = installed.choices(class, input).unwrap_or_default();
    let gguf = gguf_loader(class)
        .and_then(|loader| installed.choices(loader, input))
        .unwrap_or_default();
    let is_loadable = |file: &&String| {
        let name = PATTERNS.normalize(file_name(file));
        !PATTERNS.unloadable.iter().any(|sign| name.contains(sign))
    };
    stock
        .iter()
        .chain(gguf.iter().filter(|file| is_gguf(file)))
        .filter(is_loadable)
}

/// The best of the user's files for `wanted`. Among equals a GGUF file comes last, since it is slower.
fn stand_in<'i>(
    installed: &'i Installed,
    input: &Input,
    wanted: &str,
    latitude: Latitude,
) -> Option<&'i String> {
    let same = identity(wanted);
    let pattern = PATTERNS
        .files
        .iter()
        .find(|(file, _)| identity(file) == same)
        .map(|(_, pattern)| pattern);
    let rank = |file: &str| {
        let by_pattern =
            pattern.and_then(|pattern| pattern.rank(&PATTERNS.normalize(file_name(file))));
        match (is_main(input), latitude) {
            (true, Latitude::Family) => by_pattern,
            _ if identity(file) == same => Some(0),
            (true, Latitude::Precision) => None,
            (false, _) => Some(by_pattern? + 1),
        }
    };
    let ranked = loadable(installed, input.class, input.name)
        .filter_map(|file| Some((rank(file)?, is_gguf(file), file)));
    Some(ranked.min()?.2)
}

/// The graph with the user's own files in it, or the files that are missing.
pub(super) fn adapt(
    graph: &Graph,
    installed: &Installed,
    latitude: Latitude,
) -> Result<Graph, Vec<String>> {
    let mut adapted = graph.clone();
    let mut missing = Vec::new();
    for input in graph
        .inputs()
        .filter(|input| installed.choices(input.class, input.name).is_some())
    {
        let Some(wanted) = input.value.as_str().filter(|file| stem(file).is_some()) else {
            continue;
        };
        let Some(file) = stand_in(installed, &input, wanted, latitude) else {
            missing.push(wanted.to_owned());
            continue;
        };
        adapted.set(input.node, input.name, file.as_str().into());
        if let Some(loader) = gguf_loader(input.class)
            && is_gguf(file)
        {
            adapted.0[input.node]["class_type"] = loader.into();
            adapted.remove(input.node, "weight_dtype");
            adapted.remove(input.node, "device");
        }
    }
    if missing.is_empty() {
        Ok(adapted)
    } else {
        Err(missing)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_has_one_name_in_every_precision() {
        let rows = [
            (
                "Krea\\Krea2_Turbo_fp8_scaled.safetensors",
                Some("krea2-turbo"),
            ),
            ("krea2-turbo-Q5_K_S.gguf", Some("krea2-turbo")),
            ("Qwen3-4B.i1-IQ4_XS.GGUF", Some("qwen3-4b")),
            (
                "qwen_image_2.1_int8_convrot.safetensors",
                Some("qwen-image-2.1"),
            ),
            ("gemma.Q8_0.gguf", Some("gemma")),
            ("a fox. At dusk", None),
        ];
        for (file, name) in rows {
            assert_eq!(model_name(file).as_deref(), name);
        }
    }
}
