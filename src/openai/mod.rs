//! OpenAI's wire format, as far as we act on it. Nothing here does I/O.

pub mod calls;
pub mod json;
pub mod message;
pub mod reasoning;
pub mod request;

/// Seconds since 1970, for `created`.
pub fn now() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs())
}
