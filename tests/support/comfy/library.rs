//! The stand-in's nodes and model files.

use serde_json::{Value, json};

use super::World;

impl World {
    pub(super) fn folder(&self, folder: &str) -> Vec<String> {
        self.models
            .iter()
            .filter_map(|path| Some(path.strip_prefix(folder)?.strip_prefix('/')?.to_owned()))
            .collect()
    }

    pub(super) fn object_info(&self) -> Value {
        let mut info: Value =
            serde_json::from_str(include_str!("../../fixtures/recorded/object_info.json")).unwrap();
        for (class, input, folder) in [
            ("CheckpointLoaderSimple", "ckpt_name", "checkpoints"),
            ("UNETLoader", "unet_name", "diffusion_models"),
            ("VAELoader", "vae_name", "vae"),
            ("CLIPLoader", "clip_name", "text_encoders"),
            ("DualCLIPLoader", "clip_name1", "text_encoders"),
            ("DualCLIPLoader", "clip_name2", "text_encoders"),
        ] {
            info[class]["input"]["required"][input] = json!([self.folder(folder)]);
        }
        info
    }

    /// The nodes that lack a required input or name something that is not there.
    pub(super) fn node_errors(&self, graph: &Value) -> Value {
        let info = self.object_info();
        let faults = graph.as_object().unwrap().iter().filter_map(|(id, node)| {
            let class = node["class_type"].as_str().unwrap();
            let (name, _) = info[class]["input"]["required"].as_object()?.iter().find(|(name, spec)| {
                let value = &node["inputs"][name];
                value.is_null() || (*name != "image" && spec[0].as_array().is_some_and(|choices| !choices.contains(value)))
            })?;
            let error = json!({"type": "value_not_in_list", "message": "Value not in list", "details": format!("{name}: {}", node["inputs"][name])});
            Some((id.clone(), json!({"errors": [error], "class_type": class})))
        });
        Value::Object(faults.collect())
    }
}
