//! A proxy that lets any chat model draw. `docs/architecture.md` follows a request through these modules.
//!
//! The library is there for the binary, its tests and its fuzzers, and is not a stable interface.

pub mod allocator;
pub mod api;
pub mod app;
pub mod chat;
pub mod check;
pub mod cli;
pub mod comfy;
pub mod config;
pub mod draw;
pub mod files;
pub mod gpu;
pub mod metrics;
pub mod net;
pub mod pictures;
pub mod server;
pub mod status;
pub mod tasks;
pub mod upstream;
pub mod wire;
pub mod wording;
pub mod workflow;
