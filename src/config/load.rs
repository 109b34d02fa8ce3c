//! Lays the file, the environment and the flags over each other, and says where a bad value came from.

use std::{
    io,
    path::{Path, PathBuf},
};

use figment::{
    Figment,
    providers::{Env, Serialized},
};
use toml::de::DeTable;

use super::Config;
use crate::files;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

#[derive(Clone, Default, clap::Args)]
pub struct Flags {
    /// The config file [default: drawthru/drawthru.toml in your config folder]
    #[arg(long, global = true, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Where to listen [default: 127.0.0.1:8190]
    #[arg(long, global = true, value_name = "ADDR")]
    pub listen: Option<String>,
    /// The base URL that your frontend used before [default: http://127.0.0.1:8080]
    #[arg(long, global = true, value_name = "URL")]
    pub upstream: Option<String>,
    /// ComfyUI's address [default: http://127.0.0.1:8188]
    #[arg(long, global = true, value_name = "URL")]
    pub comfyui: Option<String>,
}

/// A setting from outside the file.
#[derive(Clone)]
struct Override {
    key: String,
    value: String,
    /// The flag or the variable.
    name: String,
}

#[derive(Clone, Default)]
pub(super) struct Sources {
    file: PathBuf,
    text: String,
    overrides: Vec<Override>,
}

/// The file that is read when none is named.
pub fn default_file() -> PathBuf {
    dirs::config_dir()
        .unwrap_or_default()
        .join("drawthru")
        .join("drawthru.toml")
}

impl Flags {
    /// The config file, if one was named.
    pub fn file(&self) -> Option<PathBuf> {
        self.config.clone().or_else(|| {
            std::env::var_os("DRAWTHRU_CONFIG")
                .filter(|file| !file.is_empty())
                .map(Into::into)
        })
    }

    /// The flags that were given: the flag, its key and its value.
    pub fn given(&self) -> impl Iterator<Item = (&'static str, &'static str, &str)> {
        [
            ("--listen", "listen", &self.listen),
            ("--upstream", "upstream.url", &self.upstream),
            ("--comfyui", "comfyui.url", &self.comfyui),
        ]
        .into_iter()
        .filter_map(|(flag, key, value)| Some((flag, key, value.as_deref()?)))
    }
}

/// Variables, then flags. Every value stays a string, or figment would take a key of digits for a number.
fn overrides(flags: &Flags) -> Vec<Override> {
    // Kubernetes sets DRAWTHRU_PORT and DRAWTHRU_SERVICE_HOST for a service of that name.
    let is_setting = |key: &str| {
        !["config", "log", "port", "service"].contains(&key.split('_').next().unwrap_or(key))
    };
    let environment = Env::prefixed("DRAWTHRU_").split("__");
    let variables = environment
        .iter()
        .filter(|(key, value)| is_setting(key.as_str()) && !value.is_empty());
    let variables = variables.map(|(key, value)| {
        let name = format!(
            "DRAWTHRU_{}",
            key.as_str().replace('.', "__").to_uppercase()
        );
        Override {
            key: key.to_string(),
            value,
            name,
        }
    });
    let flags = flags.given().map(|(name, key, value)| Override {
        key: key.into(),
        value: value.into(),
        name: name.into(),
    });
    variables.chain(flags).collect()
}

impl Sources {
    fn overriding(&self, key: &str) -> Option<&Override> {
        self.overrides.iter().rfind(|o| {
            o.key
                .strip_prefix(key)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        })
    }

    fn line_of(&self, key: &str) -> Option<usize> {
        let root = DeTable::parse(&self.text).ok()?;
        let mut steps = key.split('.');
        let first = root.get_ref().get(steps.next()?)?;
        let value = steps.try_fold(first, |table, step| table.get_ref().get(step))?;
        Some(files::line_at(&self.text, value.span().start))
    }

    fn blame(&self, key: &str, why: &str) -> Error {
        Error(match (self.overriding(key), self.line_of(key)) {
            (Some(Override { name, .. }), _) => format!("{name}: {key}: {why}"),
            (None, Some(line)) => format!("{}, line {line}: {key}: {why}", self.file.display()),
            (None, None) => format!("{key}: {why}"),
        })
    }
}

impl Config {
    /// Reads the file, the variables and the flags, of which the later beat the earlier.
    pub fn load(flags: &Flags) -> Result<Self, Error> {
        let file = flags.file().unwrap_or_else(default_file);
        let text = match files::read_text(&file, 1 << 20) {
            Err(why) if why.kind() == io::ErrorKind::NotFound && flags.file().is_none() => {
                String::new()
            }
            read => read.map_err(|why| Error(format!("{}: {why}", file.display())))?,
        };
        // figment's errors have no line, so the file is first read by itself.
        let in_file = |why| Error(format!("{}, {why}", file.display()));
        files::from_toml::<Self>(&text).map_err(in_file)?;
        let table: toml::Table = files::from_toml(&text).map_err(in_file)?;

        let sources = Sources {
            file,
            text,
            overrides: overrides(flags),
        };
        let layers = sources
            .overrides
            .iter()
            .map(|o| Serialized::default(&o.key, &o.value));
        let merged = layers
            .fold(Figment::from(Serialized::defaults(table)), Figment::merge)
            .extract_lossy::<Self>();
        let mut config =
            merged.map_err(|why| sources.blame(&why.path.join("."), &why.kind.to_string()))?;

        for (key, path) in [
            ("draw.workflows", &mut config.draw.workflows),
            ("draw.presets", &mut config.draw.presets),
            ("pictures.dir", &mut config.pictures.dir),
        ] {
            if path.to_string_lossy().contains(char::is_control) {
                let why = format!(
                    "{path:?} has a control character. {}",
                    files::BACKSLASH_ADVICE
                );
                return Err(sources.blame(key, &why));
            }
            let start = if sources.overriding(key).is_some() {
                None
            } else {
                sources.file.parent()
            };
            *path = resolve(start.unwrap_or(Path::new("")), path);
        }
        config.sources = sources;
        config.validate()?;
        Ok(config)
    }

    /// An error that says where `key` was set.
    pub fn blame(&self, key: &str, why: &str) -> Error {
        self.sources.blame(key, why)
    }

    fn validate(&self) -> Result<(), Error> {
        let servers = [
            ("upstream.url", &self.upstream.url),
            ("comfyui.url", &self.comfyui.url),
        ];
        for (key, server) in servers {
            if server.url.query().is_some() {
                return Err(self.blame(key, "a base URL cannot have a ?query"));
            }
            let host = server
                .url
                .host_str()
                .unwrap_or_default()
                .trim_matches(['[', ']']);
            let own = self.listen.ip();
            let local = ["localhost", "127.0.0.1"].contains(&host)
                && (own.is_unspecified() || own == std::net::Ipv4Addr::LOCALHOST);
            if (local || host.parse() == Ok(own))
                && server.url.port_or_known_default() == Some(self.listen.port())
            {
                return Err(self.blame(key, "this is the address that drawthru itself listens on"));
            }
        }
        match self
            .allowed_origins
            .iter()
            .find(|origin| !(origin.contains("://") || ["*", "null"].contains(&origin.as_str())))
        {
            Some(origin) => Err(self.blame(
                "allowed_origins",
                &format!("{origin:?} is not an origin such as \"https://chat.example.net\""),
            )),
            None => Ok(()),
        }
    }

    /// Refuses to serve the network without a key, unless that was asked for.
    pub fn validate_exposure(&self) -> Result<(), Error> {
        if self.listen.ip().is_loopback() || !self.api_keys.is_empty() || self.allow_anonymous {
            return Ok(());
        }
        Err(self.blame(
            "listen",
            "other machines can reach this address; set api_keys, or allow_anonymous = true to let them all in",
        ))
    }
}

fn resolve(start: &Path, path: &Path) -> PathBuf {
    match (path.strip_prefix("~"), dirs::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => start.join(path),
    }
}
