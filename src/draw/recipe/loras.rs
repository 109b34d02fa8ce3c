//! The LoRAs that an order asks for.

use crate::{
    draw::{Error, names},
    wording::shorten,
    workflow::{Installed, Lora},
};

const OPENING: &str = "<lora:";
const MOST_LORAS: usize = 16;
/// The largest strength that ComfyUI's loader accepts, positive or negative.
const MOST_STRENGTH: f64 = 100.0;

/// `NAME`, `NAME:0.8`, or `NAME:0.5:0.8` with the text encoder's strength first, as AUTOMATIC1111 has it.
fn read_tag(inside: &str) -> Option<Lora> {
    let mut parts = inside.split(':').map(str::trim);
    let name = parts.next().filter(|name| !name.is_empty())?.to_owned();
    let strengths: Vec<f64> = parts.map(|part| part.parse().ok()).collect::<Option<_>>()?;
    let (strength, clip_strength) = match strengths[..] {
        [] => (1.0, None),
        [both] => (both, None),
        [clip, model] => (model, Some(clip)),
        _ => return None,
    };
    Some(Lora {
        name,
        strength,
        clip_strength,
    })
}

/// The prompt without its `<lora:…>` tags, and what they ask for.
pub fn take_tags(prompt: &str) -> Result<(String, Vec<Lora>), Error> {
    let mut words = String::new();
    let mut loras = Vec::new();
    let mut at = 0;
    for (start, _) in prompt.to_ascii_lowercase().match_indices(OPENING) {
        let after = prompt.split_at(start + OPENING.len()).1;
        let inside = after
            .split_once('>')
            .map(|(inside, _)| inside)
            .filter(|inside| !inside.contains('<'));
        let Some((inside, lora)) = inside.and_then(|inside| Some((inside, read_tag(inside)?)))
        else {
            let tag = shorten(after.split('>').next().unwrap_or_default(), 60);
            return Err(Error::Invalid(format!(
                "the LoRA {tag:?} cannot be read; write it as <lora:NAME:0.8>"
            )));
        };
        words += prompt
            .get(at..start)
            .unwrap_or_default()
            .trim_end_matches(' ');
        at = start + OPENING.len() + inside.len() + 1;
        loras.push(lora);
    }
    if loras.is_empty() {
        return Ok((prompt.into(), loras));
    }
    words += prompt.split_at(at).1;
    Ok((words.trim_matches([' ', ',']).into(), loras))
}

/// The LoRA under the name of its file. An error names the nearest that ComfyUI has.
pub fn find(lora: Lora, installed: &Installed) -> Result<Lora, String> {
    let strengths = [Some(lora.strength), lora.clip_strength];
    if !strengths
        .iter()
        .flatten()
        .all(|strength| strength.abs() <= MOST_STRENGTH)
    {
        return Err(format!(
            "the strength of the LoRA {:?} must be from -100 to 100",
            shorten(&lora.name, 80)
        ));
    }
    match names::files_named(installed.loras(), &lora.name)[..] {
        [file] => Ok(Lora {
            name: file.clone(),
            ..lora
        }),
        [] => Err(names::unknown(
            "LoRA",
            &lora.name,
            installed.loras().iter().map(String::as_str),
        )),
        [one, other, ..] => Err(format!(
            "the LoRA {:?} may be {one} or {other}; give its folder too",
            lora.name
        )),
    }
}

/// Finds each LoRA's file. If two mean the same file, the later one's strength counts.
pub(super) fn find_all(
    wanted: impl Iterator<Item = Lora>,
    installed: Option<&Installed>,
) -> Result<Vec<Lora>, Error> {
    let mut found: Vec<Lora> = Vec::new();
    for (count, lora) in wanted.enumerate() {
        if count == MOST_LORAS {
            return Err(Error::Invalid(format!(
                "a picture may have {MOST_LORAS} LoRAs at most"
            )));
        }
        let installed = installed
            .ok_or_else(|| Error::Invalid("ComfyUI has not told which LoRAs it has".into()))?;
        let lora = find(lora, installed).map_err(Error::Invalid)?;
        found.retain(|earlier| earlier.name != lora.name);
        found.push(lora);
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tags_are_taken_out_wherever_they_stand() {
        let (words, loras) =
            take_tags("<LoRA:a>, a fox <lora:sub/b c: -0.5> at dusk <lora:d:0.2:0.9>").unwrap();
        assert_eq!(words, "a fox at dusk");
        let read: Vec<_> = loras
            .iter()
            .map(|lora| (&*lora.name, lora.strength, lora.clip_strength))
            .collect();
        assert_eq!(
            read,
            [
                ("a", 1.0, None),
                ("sub/b c", -0.5, None),
                ("d", 0.9, Some(0.2))
            ]
        );
        for bad in ["<lora:a:strong>", "<lora:a", "<lora:>", "<lora:<lora:a>"] {
            assert!(take_tags(bad).is_err(), "{bad}");
        }
    }
}
