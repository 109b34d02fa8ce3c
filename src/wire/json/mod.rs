//! JSON that remembers where each value stands, so that it can be edited without being written again.
//!
//! serde_json checks the syntax, in one pass. Strings stay escaped until somebody asks: decoding costs a copy, and
//! serde_json's own `Value` fails on the lone surrogates that JavaScript clients send after cutting an emoji in half.

mod parse;

use std::{borrow::Cow, fmt, ops::Range};

use serde::de::{Deserializer, Visitor};

/// The most values that one document is taken apart into.
pub const MAX_VALUES: usize = 1_000_000;

#[derive(Debug, PartialEq, Eq)]
pub enum Error {
    Syntax,
    TooManyValues,
}

/// Which members of an object are opened, and with what shape in turn. The shape of an array is that of its elements.
/// Every other value is kept as raw text, and looking inside it is a bug that panics in a debug build.
pub struct Shape(pub &'static [(&'static str, Shape)]);

impl Shape {
    /// An object whose members are all left closed.
    pub const FLAT: Self = Self(&[]);
}

/// A parsed text. `S` owns or borrows its bytes, which are valid UTF-8 and valid JSON.
pub struct Document<S> {
    source: S,
    /// The values in the order of the text, so that a value's descendants follow it.
    nodes: Vec<Node>,
}

#[derive(Clone, Copy, Default)]
struct Span {
    start: u32,
    end: u32,
}

impl Span {
    fn range(self) -> Range<usize> {
        self.start as usize..self.end as usize
    }
}

#[derive(Clone, Copy, Default)]
struct Node {
    /// With its quotes. Empty for the root and for the elements of an array.
    key: Span,
    value: Span,
    descendants: u32,
    is_open: bool,
    /// See [`fingerprint`]. [`ESCAPED`] for a key that has to be decoded to be compared.
    fingerprint: u16,
}

const ESCAPED: u16 = u16::MAX;

/// Tells most keys apart without a look at the text.
fn fingerprint(key: &[u8]) -> u16 {
    u16::from_be_bytes([
        key.len() as u8 & 0x7f,
        key.last().copied().unwrap_or_default(),
    ])
}

/// Where a value is in its document.
#[derive(Clone, Copy)]
pub struct Place(u32);

impl<S: AsRef<[u8]>> Document<S> {
    /// Checks all of the syntax, and notes the places of what `shape` opens.
    pub fn parse(source: S, shape: &Shape) -> Result<Self, Error> {
        let nodes = parse::nodes_of(source.as_ref(), shape)?;
        Ok(Self { source, nodes })
    }

    pub fn source(&self) -> &S {
        &self.source
    }

    /// How many values it has been taken apart into.
    pub fn values(&self) -> usize {
        self.nodes.len()
    }

    pub fn root(&self) -> Json<'_> {
        self.at(Place(0))
    }

    /// The value at a place of this document.
    pub fn at(&self, place: Place) -> Json<'_> {
        Json {
            source: self.source.as_ref(),
            nodes: &self.nodes,
            index: place.0 as usize,
        }
    }
}

/// One value of a [`Document`].
#[derive(Clone, Copy)]
pub struct Json<'a> {
    source: &'a [u8],
    nodes: &'a [Node],
    index: usize,
}

impl<'a> Json<'a> {
    fn node(self) -> &'a Node {
        &self.nodes[self.index]
    }

    pub fn place(self) -> Place {
        Place(self.index as u32)
    }

    /// Another value of the same document.
    pub fn beside(self, place: Place) -> Self {
        Self {
            index: place.0 as usize,
            ..self
        }
    }

    /// Where the value stands in the source.
    pub fn range(self) -> Range<usize> {
        self.node().value.range()
    }

    /// The value as it is written.
    pub fn raw(self) -> &'a [u8] {
        &self.source[self.range()]
    }

    pub fn raw_text(self) -> Cow<'a, str> {
        lossy(self.raw())
    }

    /// Whether the value is written exactly so.
    pub fn is(self, raw: &str) -> bool {
        self.raw() == raw.as_bytes()
    }

    pub fn is_array(self) -> bool {
        self.raw().starts_with(b"[")
    }

    pub fn is_object(self) -> bool {
        self.raw().starts_with(b"{")
    }

    /// Whether this is null, or a string, array or object with nothing in it.
    pub fn is_blank(self) -> bool {
        match self.raw() {
            [b'[' | b'{', inside @ .., _] => inside.trim_ascii().is_empty(),
            raw => raw == b"null" || raw == b"\"\"",
        }
    }

    /// The name of this member, as it is written. Empty for an element.
    pub fn key(self) -> Text<'a> {
        Text(&self.source[self.node().key.range()])
    }

    /// Whether this is the member `key`, however its name is written.
    #[inline]
    pub fn has_key(self, key: &str) -> bool {
        match self.node().fingerprint {
            ESCAPED => self.key().decode() == key,
            own => own == fingerprint(key.as_bytes()) && self.key().is(key),
        }
    }

    /// The members of an object, or the elements of an array.
    pub fn children(self) -> impl Iterator<Item = Self> {
        debug_assert!(
            self.node().is_open
                || !(self.is_array() || self.is_object())
                || self.node().key.range().is_empty(),
            "the shape does not open {}",
            self.key().decode()
        );
        let end = self.index + self.node().descendants as usize;
        let mut next = self.index + 1;
        std::iter::from_fn(move || {
            if next > end {
                return None;
            }
            let child = Self {
                index: next,
                ..self
            };
            next += 1 + child.node().descendants as usize;
            Some(child)
        })
    }

    /// The member `key`, null or not. Of duplicates the last counts, as it does for the servers.
    #[inline]
    pub fn member(self, key: &str) -> Option<Self> {
        self.children().filter(|child| child.has_key(key)).last()
    }

    /// The member `key`, unless it is null.
    pub fn get(self, key: &str) -> Option<Self> {
        self.member(key).filter(|child| !child.is("null"))
    }

    /// The elements of the array `key`; none when it is anything else.
    pub fn items(self, key: &str) -> impl Iterator<Item = Self> + use<'a> {
        self.get(key)
            .filter(|value| value.is_array())
            .into_iter()
            .flat_map(Self::children)
    }

    /// None for anything but a string.
    pub fn text(self) -> Option<Text<'a>> {
        if self.raw().starts_with(b"\"") {
            Some(Text(self.raw()))
        } else {
            None
        }
    }

    /// The string `key`; empty when there is none.
    pub fn text_at(self, key: &str) -> Text<'a> {
        self.get(key).and_then(Self::text).unwrap_or_default()
    }

    /// The member `key`, if it is a whole number.
    pub fn number_at(self, key: &str) -> Option<u64> {
        self.get(key)?.raw_text().parse().ok()
    }

    /// This object with members set to raw JSON or, for `None`, taken out. The other values keep their bytes.
    pub fn with(self, changes: &[(&str, Option<&str>)]) -> String {
        let mut out = String::from("{");
        let mut add = |key: &str, value: &str| {
            out.extend([if out.len() > 1 { "," } else { "" }, key, ":", value])
        };
        for child in self.children() {
            match changes.iter().find(|(key, _)| child.has_key(key)) {
                Some((_, Some(value))) => add(&lossy(child.key().0), value),
                Some((_, None)) => {}
                None => add(&lossy(child.key().0), &child.raw_text()),
            }
        }
        for (key, value) in changes {
            if let Some(value) = value
                && self.member(key).is_none()
            {
                add(&quote(key), value);
            }
        }
        out + "}"
    }
}

/// A string as it is written, with its quotes.
#[derive(Clone, Copy, Default)]
pub struct Text<'a>(&'a [u8]);

impl<'a> Text<'a> {
    /// `quoted` must be one JSON string.
    pub fn new(quoted: &'a [u8]) -> Self {
        Self(quoted)
    }

    pub fn quoted(self) -> &'a [u8] {
        self.0
    }

    /// What stands between the quotes. Plain ASCII can be searched for here, without decoding.
    pub fn escaped(self) -> &'a [u8] {
        match self.0 {
            [_, inside @ .., _] => inside,
            _ => &[],
        }
    }

    pub fn is_empty(self) -> bool {
        self.escaped().is_empty()
    }

    pub fn is(self, plain: &str) -> bool {
        self.escaped() == plain.as_bytes()
    }

    /// A lone surrogate becomes replacement characters.
    pub fn decode(self) -> Cow<'a, str> {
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
        if memchr::memchr(b'\\', self.0).is_none() {
            return lossy(self.escaped());
        }
        let decoded = serde_json::Deserializer::from_slice(self.0).deserialize_bytes(Lossy);
        decoded.map_or_else(|_| lossy(self.escaped()), Cow::Owned)
    }
}

/// `text` as a JSON string.
pub fn quote(text: &str) -> String {
    let mut quoted = Vec::with_capacity(text.len() + text.len() / 8 + 2);
    // Writing to memory cannot fail, and what is written is UTF-8.
    let _ = serde_json::to_writer(&mut quoted, text);
    String::from_utf8(quoted).unwrap_or_default()
}

/// `text` as it stands between a string's quotes.
pub fn escape(text: &str) -> Vec<u8> {
    Text(quote(text).as_bytes()).escaped().to_vec()
}

/// `String::from_utf8_lossy`, which alone is some ten times slower on valid text.
pub fn lossy(bytes: &[u8]) -> Cow<'_, str> {
    simdutf8::basic::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Cow::Borrowed)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHAPE: Shape = Shape(&[("list", Shape::FLAT)]);

    #[test]
    fn keys_are_read_as_servers_read_them() {
        let document = Document::parse(
            r#"{"model":"a","mod\u0065l":"b\ud83d\udcce\ud83d"}"#,
            &SHAPE,
        )
        .unwrap();
        assert!(
            document
                .root()
                .text_at("model")
                .decode()
                .starts_with("b📎\u{fffd}")
        );
    }

    #[test]
    fn changed_members_are_set_in_place_and_the_rest_keep_their_bytes() {
        let document =
            Document::parse(r#"{ "a": 0.70, "b": 1, "list": [ {} ], "c": 2 }"#, &SHAPE).unwrap();
        let changes = [("b", None), ("c", Some("3")), ("d", Some("4")), ("e", None)];
        assert_eq!(
            document.root().with(&changes),
            r#"{"a":0.70,"list":[ {} ],"c":3,"d":4}"#
        );
    }

    #[test]
    fn depth_is_free_and_breadth_is_capped() {
        let parse = |list: String| {
            Document::parse(format!("{{\"list\":{list}}}"), &SHAPE)
                .map(|document| document.nodes.len())
        };
        assert_eq!(parse("[".repeat(100_000) + &"]".repeat(100_000)), Ok(3));
        assert_eq!(
            parse(format!("[{}1]", "123456,".repeat(100_000))),
            Ok(100_003)
        );
        assert_eq!(
            parse(format!("[{}1]", "1,".repeat(100_000))),
            Err(Error::TooManyValues)
        );
        assert_eq!(
            parse(format!("[{}1]", "123456,".repeat(MAX_VALUES))),
            Err(Error::TooManyValues)
        );
        assert_eq!(parse("[1,]".into()), Err(Error::Syntax));
    }

    #[test]
    #[cfg(debug_assertions)]
    #[should_panic(expected = "does not open other")]
    fn a_lookup_in_what_the_shape_does_not_open_fails_loudly() {
        let document = Document::parse(r#"{"other":{"a":1}}"#, &SHAPE).unwrap();
        document.root().get("other").unwrap().get("a");
    }
}
