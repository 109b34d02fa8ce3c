//! Reading and writing the files that users keep.

use std::{
    fs::File,
    io::{self, Read, Write},
    path::Path,
};

use serde::de::DeserializeOwned;

/// How the name of a file begins while it is being written.
pub const UNFINISHED: &str = ".drawthru-unfinished-";

/// Between double quotes, TOML takes the `\t` of `C:\temp` for a tab.
pub const BACKSLASH_ADVICE: &str =
    r"Put a path with backslashes in single quotes, as in 'C:\pictures'";

/// A file of at most `limit` bytes.
pub fn read(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    let file = File::open(path)?;
    let mut bytes = Vec::with_capacity(
        usize::try_from(file.metadata()?.len()).map_or(0, |size| size.min(limit) + 1),
    );
    file.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > limit {
        return Err(io::Error::other(format!(
            "the file is larger than {} MiB",
            limit >> 20
        )));
    }
    Ok(bytes)
}

/// The text of a file, less any byte order mark.
pub fn text(bytes: &[u8]) -> io::Result<&str> {
    let text = std::str::from_utf8(bytes)
        .map_err(|_| io::Error::other("the file is not UTF-8 text; save it as UTF-8"))?;
    Ok(text.trim_start_matches('\u{feff}'))
}

pub fn read_text(path: &Path, limit: usize) -> io::Result<String> {
    text(&read(path, limit)?).map(str::to_owned)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Readers {
    Owner,
    /// Whoever the umask lets.
    All,
}

/// Whether a file could be written in `folder` now.
pub fn probe(folder: &Path) -> io::Result<()> {
    let path = folder.join(format!("{UNFINISHED}{}", uuid::Uuid::new_v4()));
    write_whole(&path, b"probe", Readers::Owner).and_then(|()| std::fs::remove_file(&path))
}

/// Writes a file whole or not at all.
pub fn write_whole(path: &Path, bytes: &[u8], readers: Readers) -> io::Result<()> {
    let folder = path.parent().unwrap_or(Path::new(""));
    std::fs::create_dir_all(folder)?;
    let mut builder = tempfile::Builder::new();
    if readers == Readers::All {
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
    }
    let mut file = builder.prefix(UNFINISHED).tempfile_in(folder)?;
    file.as_file_mut().write_all(bytes)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}

/// The number, from 1, of the line that has the byte at `offset`.
pub fn line_at(text: &str, offset: usize) -> usize {
    1 + text
        .bytes()
        .take(offset)
        .filter(|&byte| byte == b'\n')
        .count()
}

/// Reads TOML. An error gives the line and the key, but not the line's text, which may hold a secret.
pub fn from_toml<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    let line = |why: &toml::de::Error| line_at(text, why.span().map_or(0, |span| span.start));
    let document = toml::Deserializer::parse(text).map_err(|why| {
        let faulty = text.lines().nth(line(&why) - 1).unwrap_or_default();
        let key = faulty
            .split_once('=')
            .map(|(key, _)| key.trim())
            .filter(|key| key.chars().all(|c| c.is_alphanumeric() || "_.".contains(c)));
        let key = key.map(|key| format!("{key}: ")).unwrap_or_default();
        let mut message = format!("line {}: {key}{}", line(&why), why.message());
        if faulty.contains('\\') {
            message += &format!(". {BACKSLASH_ADVICE}");
        }
        message
    })?;
    serde_path_to_error::deserialize(document).map_err(|why| match why.path().iter().next() {
        // A key that is missing from the whole file has no line.
        None => why.inner().message().to_owned(),
        Some(_) => format!(
            "line {}: {}: {}",
            line(why.inner()),
            why.path(),
            why.inner().message()
        ),
    })
}
