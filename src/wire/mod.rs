//! Formats on the wire, read so that their bytes can be passed on unchanged. Nothing here does I/O.

pub mod frames;
pub mod json;
pub mod splice;
pub mod sse;
