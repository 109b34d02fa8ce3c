//! The real binary, in a folder of its own.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use super::until;

pub struct Process {
    pub child: Child,
    pub url: String,
    log: PathBuf,
}

/// A command that sees nothing of the user's own settings.
pub fn command(program: impl AsRef<std::ffi::OsStr>, home: &Path) -> Command {
    let mut command = Command::new(program);
    command
        .env_clear()
        .env("HOME", home)
        .env("XDG_CONFIG_HOME", home)
        .env("XDG_DATA_HOME", home)
        .current_dir(home)
        .stdin(Stdio::null());
    command
}

impl Process {
    pub async fn start(command: &mut Command, home: &Path) -> Self {
        let log = home.join("log");
        let child = command.stderr(fs::File::create(&log).unwrap()).spawn().unwrap();
        let mut process = Self { child, url: String::new(), log };
        until("drawthru listens", || {
            assert!(process.child.try_wait().unwrap().is_none(), "drawthru ended: {}", process.log());
            process.url = process
                .log()
                .split_once("frontend is ")
                .and_then(|(_, rest)| rest.split_once("/v1"))
                .unwrap_or_default()
                .0
                .to_owned();
            !process.url.is_empty()
        })
        .await;
        process
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }

    pub fn terminate(&self) {
        assert!(Command::new("sh").arg("-c").arg(format!("kill {}", self.child.id())).status().unwrap().success());
    }

    pub fn kill(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            eprintln!("{}", self.log());
        }
    }
}
