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

/// See [`Process::mebibytes`].
pub fn mebibytes(pid: u32, field: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace()
        .nth(1)
        .unwrap()
        .parse::<f64>()
        .unwrap()
        / 1024.0
}

impl Process {
    pub async fn start(command: &mut Command, home: &Path) -> Self {
        let log = home.join("log");
        let child = command
            .stderr(fs::File::create(&log).unwrap())
            .spawn()
            .unwrap();
        let mut process = Self {
            child,
            url: String::new(),
            log,
        };
        until("drawthru listens", || {
            assert!(
                process.child.try_wait().unwrap().is_none(),
                "drawthru ended: {}",
                process.log()
            );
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

    /// A figure from Linux, in MiB: `VmHWM` for the peak, `VmRSS` for now.
    pub fn mebibytes(&self, field: &str) -> f64 {
        mebibytes(self.child.id(), field)
    }

    pub fn terminate(&self) {
        assert!(
            Command::new("sh")
                .arg("-c")
                .arg(format!("kill {}", self.child.id()))
                .status()
                .unwrap()
                .success()
        );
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
