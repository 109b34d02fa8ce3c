//! The stand-in's nodes, model files, saved workflows and templates.

use std::{
    collections::HashMap,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
};

use axum::{
    Json, Router,
    extract::{Path, Query, State},
    http::StatusCode,
    routing::get,
};
use serde_json::{Value, json};

use super::{Shared, World};

pub(super) fn routes() -> Router<Shared> {
    type S = State<Shared>;
    type Q = Query<HashMap<String, String>>;
    type P = Path<String>;
    let found = |value: Option<&Value>| value.cloned().map(Json).ok_or(StatusCode::NOT_FOUND);
    Router::new()
        .route(
            "/object_info",
            get(async |s: S| Json(s.world().object_info())),
        )
        .route(
            "/models/{folder}",
            get(async |s: S, folder: P| Json(s.world().folder(&folder))),
        )
        .route(
            "/experiment/models/checkpoints",
            get(async |s: S| Json(s.world().checkpoint_sizes())),
        )
        .route(
            "/view_metadata/{folder}",
            get(async move |s: S, q: Q| found(s.world().metadata.get(&q["filename"]))),
        )
        .route(
            "/userdata",
            get(async |s: S, q: Q| Json(s.world().saved_in(&q["dir"]))),
        )
        .route(
            "/userdata/{path}",
            get(async move |s: S, path: P| {
                found(s.world().saved.get(path.trim_start_matches("workflows/")))
            }),
        )
        .route(
            "/templates/{file}",
            get(async move |s: S, file: P| found(s.world().template(&file).as_ref())),
        )
}

impl World {
    /// As in ComfyUI, GGUF files are listed only in the folders of ComfyUI-GGUF.
    fn folder(&self, folder: &str) -> Vec<String> {
        let (folder, wants_gguf) = match folder {
            "unet_gguf" => ("diffusion_models", true),
            "clip_gguf" => ("text_encoders", true),
            other => (other, false),
        };
        let names = self
            .models
            .iter()
            .filter_map(|path| path.strip_prefix(folder)?.strip_prefix('/'));
        names
            .filter(|name| name.ends_with(".gguf") == wants_gguf)
            .map(str::to_owned)
            .collect()
    }

    fn checkpoint_sizes(&self) -> Value {
        self.sizes
            .iter()
            .map(|(name, size)| json!({"name": name, "size": size}))
            .collect()
    }

    fn saved_in(&self, folder: &str) -> Value {
        let entry = |(path, file): (&String, &Value)| {
            let path = format!("workflows/{path}")
                .strip_prefix(folder)?
                .strip_prefix('/')?
                .to_owned();
            let modified = BuildHasherDefault::<DefaultHasher>::default().hash_one(file);
            Some(json!({"path": path, "size": 1, "modified": modified}))
        };
        self.saved.iter().filter_map(entry).collect()
    }

    fn template(&self, file: &str) -> Option<Value> {
        let name = file.strip_suffix(".json")?;
        if name == "index" {
            return Some(
                json!([{"templates": self.templates.iter().map(|(entry, _)| entry).collect::<Vec<_>>()}]),
            );
        }
        Some(
            self.templates
                .iter()
                .find(|(entry, _)| entry["name"] == name)?
                .1
                .clone(),
        )
    }

    pub fn object_info(&self) -> Value {
        let mut info: Value =
            serde_json::from_str(include_str!("../../fixtures/recorded/object_info.json")).unwrap();
        let lists: [(&str, &[&str], &[&str]); 10] = [
            ("CheckpointLoaderSimple", &["ckpt_name"], &["checkpoints"]),
            ("UNETLoader", &["unet_name"], &["diffusion_models"]),
            ("UnetLoaderGGUF", &["unet_name"], &["unet_gguf"]),
            ("VAELoader", &["vae_name"], &["vae"]),
            ("LoraLoader", &["lora_name"], &["loras"]),
            ("LoraLoaderModelOnly", &["lora_name"], &["loras"]),
            ("CLIPLoader", &["clip_name"], &["text_encoders"]),
            (
                "CLIPLoaderGGUF",
                &["clip_name"],
                &["text_encoders", "clip_gguf"],
            ),
            (
                "DualCLIPLoader",
                &["clip_name1", "clip_name2"],
                &["text_encoders"],
            ),
            (
                "DualCLIPLoaderGGUF",
                &["clip_name1", "clip_name2"],
                &["text_encoders", "clip_gguf"],
            ),
        ];
        for (class, inputs, folders) in lists {
            let files: Vec<String> = folders
                .iter()
                .flat_map(|folder| self.folder(folder))
                .collect();
            for input in inputs {
                info[class]["input"]["required"][input] = json!([files]);
            }
        }
        info.as_object_mut()
            .unwrap()
            .retain(|class, _| self.has_gguf || !class.ends_with("GGUF"));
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
