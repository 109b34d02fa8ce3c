//! JSON that remembers where each value stands, so that it can be edited without being written again.
//!
//! serde_json checks the syntax, in one pass. Strings stay escaped: decoding costs a copy, and fails on the lone
//! surrogates that JavaScript clients send after cutting an emoji in half.

use std::{borrow::Cow, cell::Cell, fmt, ops::Range};

use bytes::{Bytes, BytesMut};
use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

/// The most values that one document is taken apart into. Each costs 64 bytes, however short its text.
pub const MAX_VALUES: usize = 1_000_000;
const MAX_DEPTH: u8 = 7;

#[derive(Debug, PartialEq, Eq)]
pub enum Error {
    Syntax,
    TooManyValues,
}

/// One value. Only the fields that we act on are opened; any other has no children.
#[derive(Debug)]
pub struct Json<'a> {
    pub key: Cow<'a, str>,
    pub raw: &'a str,
    pub children: Vec<Json<'a>>,
}

fn is_opened(key: &str) -> bool {
    matches!(
        key,
        "messages"
            | "content"
            | "image_url"
            | "tools"
            | "function"
            | "response_format"
            | "choices"
            | "delta"
            | "message"
            | "tool_calls"
    )
}

impl<'a> Json<'a> {
    pub fn parse(text: &'a str) -> Result<Self, Error> {
        let cursor = Cursor { text, at: Cell::new(0), values: Cell::new(0) };
        let mut parser = serde_json::Deserializer::from_str(text);
        Reader { cursor: &cursor, key: Cow::Borrowed(""), open: true, depth: 0 }
            .deserialize(&mut parser)
            .and_then(|root| parser.end().map(|()| root))
            .map_err(|_| if cursor.values.get() > MAX_VALUES { Error::TooManyValues } else { Error::Syntax })
    }

    /// The member `key`, null or not. Of duplicates the last counts, as it does for the servers.
    pub fn member(&self, key: &str) -> Option<&Self> {
        self.children.iter().rfind(|child| child.key == key)
    }

    /// The member `key`, unless it is null.
    pub fn get(&self, key: &str) -> Option<&Self> {
        self.member(key).filter(|child| child.raw != "null")
    }

    /// The elements of the array `key`; none when it is anything else.
    pub fn items(&self, key: &str) -> &[Self] {
        self.get(key).filter(|value| value.is_array()).map_or(&[], |array| &array.children)
    }

    pub fn is_array(&self) -> bool {
        self.raw.starts_with('[')
    }

    /// What stands between a string's quotes.
    pub fn escaped(&self) -> Option<&'a str> {
        self.raw.strip_prefix('"')?.strip_suffix('"')
    }

    pub fn text(&self) -> Option<Cow<'a, str>> {
        self.escaped().map(unescape)
    }

    /// The string `key`, still escaped; empty when there is none.
    pub fn escaped_at(&self, key: &str) -> &'a str {
        self.get(key).and_then(Self::escaped).unwrap_or_default()
    }

    pub fn number(&self, key: &str) -> Option<u64> {
        self.get(key)?.raw.parse().ok()
    }

    /// This object with members set to raw JSON or, for `None`, taken out. The other values keep their bytes.
    pub fn with(&self, changes: &[(&str, Option<&str>)]) -> String {
        let change = |key: &str| changes.iter().find(|(changed, _)| *changed == key).map(|(_, value)| *value);
        let old = self.children.iter().map(|child| (&*child.key, change(&child.key).unwrap_or(Some(child.raw))));
        let new = changes.iter().copied().filter(|(key, _)| self.member(key).is_none());
        object(old.chain(new).filter_map(|(key, value)| Some((key, value?))))
    }
}

/// An object of raw values.
pub fn object<'k, 'v>(members: impl IntoIterator<Item = (&'k str, &'v str)>) -> String {
    let mut out = String::from("{");
    for (key, value) in members {
        out.extend([if out.len() > 1 { "," } else { "" }, &quote(key), ":", value]);
    }
    out + "}"
}

/// An array of raw values.
pub fn array<S: std::borrow::Borrow<str>>(items: &[S]) -> String {
    format!("[{}]", items.join(","))
}

pub fn quote(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// `text` as it stands between a string's quotes.
pub fn escape(text: &str) -> String {
    let quoted = quote(text);
    quoted.get(1..quoted.len() - 1).unwrap_or_default().to_owned()
}

/// The text of a string's inside. A lone surrogate becomes replacement characters.
pub fn unescape(escaped: &str) -> Cow<'_, str> {
    struct Lossy;
    impl Visitor<'_> for Lossy {
        type Value = String;
        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("a string")
        }
        fn visit_bytes<E>(self, bytes: &[u8]) -> Result<String, E> {
            Ok(lossy(bytes).into_owned())
        }
    }
    if !escaped.contains('\\') {
        return Cow::Borrowed(escaped);
    }
    let quoted = ["\"", escaped, "\""].concat();
    serde_json::Deserializer::from_str(&quoted).deserialize_bytes(Lossy).map_or(Cow::Borrowed(escaped), Cow::Owned)
}

/// `String::from_utf8_lossy`, which alone is some ten times slower on valid text.
pub fn lossy(bytes: &[u8]) -> Cow<'_, str> {
    simdutf8::basic::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Cow::Borrowed)
}

fn span(whole: &[u8], part: &str) -> Range<usize> {
    let start = part.as_ptr().addr() - whole.as_ptr().addr();
    start..start + part.len()
}

/// Follows serde_json through the text, which does not tell where it is.
struct Cursor<'a> {
    text: &'a str,
    at: Cell<usize>,
    values: Cell<usize>,
}

impl<'a> Cursor<'a> {
    fn next_token(&self) -> usize {
        let rest = &self.text.as_bytes()[self.at.get()..];
        self.at.get() + rest.iter().take_while(|b| matches!(b, b' ' | b'\n' | b'\r' | b'\t' | b',' | b':')).count()
    }

    fn pass(&self, value: &'a RawValue) -> &'a str {
        self.at.set(span(self.text.as_bytes(), value.get()).end);
        value.get()
    }
}

struct Reader<'c, 'a> {
    cursor: &'c Cursor<'a>,
    key: Cow<'a, str>,
    open: bool,
    depth: u8,
}

impl<'c, 'a> Reader<'c, 'a> {
    fn child(&self, key: Cow<'a, str>, open: bool) -> Self {
        Self { cursor: self.cursor, key, open: open && self.depth < MAX_DEPTH, depth: self.depth + 1 }
    }
}

impl<'a> DeserializeSeed<'a> for Reader<'_, 'a> {
    type Value = Json<'a>;

    fn deserialize<D: Deserializer<'a>>(self, parser: D) -> Result<Json<'a>, D::Error> {
        let cursor = self.cursor;
        cursor.values.set(cursor.values.get() + 1);
        if cursor.values.get() > MAX_VALUES {
            return Err(de::Error::custom("too many values"));
        }
        if self.open {
            let start = cursor.next_token();
            if matches!(cursor.text.as_bytes().get(start), Some(b'{' | b'[')) {
                cursor.at.set(start + 1);
                let children = parser.deserialize_any(&self)?;
                cursor.at.set(cursor.next_token() + 1);
                let raw = cursor.text.get(start..cursor.at.get()).unwrap_or_default();
                return Ok(Json { key: self.key, raw, children });
            }
        }
        let raw = cursor.pass(de::Deserialize::deserialize(parser)?);
        Ok(Json { key: self.key, raw, children: Vec::new() })
    }
}

impl<'a> Visitor<'a> for &Reader<'_, 'a> {
    type Value = Vec<Json<'a>>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object or an array")
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut seq: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| seq.next_element_seed(self.child(Cow::Borrowed(""), true)).transpose()).collect()
    }

    fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut members = Vec::with_capacity(if self.depth == 0 { 8 } else { 4 });
        while let Some(key) = map.next_key()? {
            let quoted = self.cursor.pass(key);
            let key = unescape(quoted.get(1..quoted.len() - 1).unwrap_or_default());
            let open = is_opened(&key);
            members.push(map.next_value_seed(self.child(key, open))?);
        }
        Ok(members)
    }
}

/// Edits to a parsed document. The values handed in must come from `source`, and must not overlap.
pub struct Splices<'a> {
    source: &'a Bytes,
    edits: Vec<(Range<usize>, Bytes)>,
}

impl<'a> Splices<'a> {
    /// A run shorter than this is cheaper to copy than to write by itself.
    const COPY_BELOW: usize = 16 * 1024;

    pub fn new(source: &'a Bytes) -> Self {
        Self { source, edits: Vec::new() }
    }

    pub fn replace(&mut self, value: &Json, raw: impl Into<Bytes>) {
        self.edits.push((span(self.source, value.raw), raw.into()));
    }

    /// Adds to the end of an object or array that is not empty.
    pub fn append(&mut self, container: &Json, raw: impl Into<Bytes>) {
        let end = span(self.source, container.raw).end - 1;
        self.edits.extend([(end..end, Bytes::from_static(b",")), (end..end, raw.into())]);
    }

    /// Sets a member of an object that is not empty to the concatenation of `raw`.
    pub fn set(&mut self, object: &Json, key: &str, raw: impl IntoIterator<Item = Bytes>) {
        let old = object.member(key).map(|old| span(self.source, old.raw));
        if old.is_none() {
            self.append(object, format!("\"{key}\":"));
        }
        // At the old value's start, since its end may be where another member is appended.
        let at = old.as_ref().map_or(span(self.source, object.raw).end - 1, |old| old.start);
        self.edits.extend(raw.into_iter().map(|piece| (at..at, piece)).chain(old.map(|old| (old, Bytes::new()))));
    }

    /// The edited document in pieces. Long runs are shared with the source, not copied.
    pub fn finish(mut self) -> Vec<Bytes> {
        self.edits.sort_by_key(|(range, _)| range.start);
        let size = self.source.len() + self.edits.iter().map(|(_, raw)| raw.len()).sum::<usize>();
        let mut short = BytesMut::with_capacity(size.min(Self::COPY_BELOW));
        let mut pieces = Vec::new();
        let mut add = |from: &Bytes, run: Range<usize>| {
            if run.len() < Self::COPY_BELOW {
                short.extend_from_slice(&from[run]);
            } else {
                pieces.extend([short.split().freeze(), from.slice(run)]);
            }
        };
        let mut at = 0;
        for (range, raw) in &self.edits {
            add(self.source, at..range.start);
            add(raw, 0..raw.len());
            at = range.end;
        }
        add(self.source, at..self.source.len());
        pieces.push(short.freeze());
        pieces.retain(|piece| !piece.is_empty());
        pieces
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_keep_their_bytes_through_an_edit() {
        let text = r#" { "t": 0.70, "messages" : [ { "a": "\ud83d" } , [ ] , { } ], "n":18446744073709551616 } "#;
        let source = Bytes::from(text);
        let root = Json::parse(std::str::from_utf8(&source).unwrap()).unwrap();
        let mut splices = Splices::new(&source);
        splices.set(&root, "tools", [Bytes::from("["), Bytes::from("]")]);
        splices.set(&root, "t", [Bytes::from("1"), Bytes::from(".50")]);
        splices.replace(&root.items("messages")[1], "7");
        splices.append(root.get("messages").unwrap(), "8");
        assert_eq!(
            String::from_utf8(splices.finish().concat()).unwrap(),
            r#" { "t": 1.50, "messages" : [ { "a": "\ud83d" } , 7 , { } ,8], "n":18446744073709551616 ,"tools":[]} "#
        );
    }

    #[test]
    fn the_last_member_can_be_set_before_or_after_another_is_added() {
        let source = Bytes::from(r#"{"a":0}"#);
        let root = Json::parse(std::str::from_utf8(&source).unwrap()).unwrap();
        for keys in [["a", "b"], ["b", "a"]] {
            let mut splices = Splices::new(&source);
            keys.iter().for_each(|key| splices.set(&root, key, [Bytes::from("1")]));
            assert_eq!(splices.finish().concat(), br#"{"a":1,"b":1}"#);
        }
    }

    #[test]
    fn keys_are_read_as_servers_read_them() {
        let root = Json::parse(r#"{"model":"a","mod\u0065l":"b\ud83d\udcce"}"#).unwrap();
        assert_eq!(root.get("model").unwrap().text().unwrap(), "b📎");
    }

    #[test]
    fn depth_is_free_and_breadth_is_capped() {
        let deep = format!("{{\"messages\":{}{}}}", "[".repeat(100_000), "]".repeat(100_000));
        assert_eq!(Json::parse(&deep).unwrap().raw, deep);
        let broad = format!("{{\"messages\":[{}1]}}", "1,".repeat(MAX_VALUES));
        assert_eq!(Json::parse(&broad).unwrap_err(), Error::TooManyValues);
        assert_eq!(Json::parse("{\"messages\":[1,]}").unwrap_err(), Error::Syntax);
    }
}
