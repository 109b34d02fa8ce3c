//! Finds the places of a text's values, while serde_json checks its syntax.

use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::{ESCAPED, Error, MAX_VALUES, Node, Shape, Span, Text, fingerprint};

/// A value costs 24 bytes however short its text. Past [`FREE_VALUES`], a document must have this many bytes for each,
/// so that it never takes more than a few times its size. Only junk is denser.
const BYTES_FOR_A_VALUE: usize = 6;
const FREE_VALUES: usize = 10_000;

/// The values that `shape` opens, in the order of the text.
pub(super) fn nodes_of(source: &[u8], shape: &Shape) -> Result<Vec<Node>, Error> {
    let text = simdutf8::basic::from_utf8(source).map_err(|_| Error::Syntax)?;
    u32::try_from(text.len()).map_err(|_| Error::Syntax)?;
    let limit = MAX_VALUES.min(FREE_VALUES + text.len() / BYTES_FOR_A_VALUE);
    let mut builder = Builder {
        text,
        at: 0,
        nodes: Vec::with_capacity(24),
        limit,
    };
    let mut parser = serde_json::Deserializer::from_str(text);
    let root = Reader {
        builder: &mut builder,
        node: Node::default(),
        shape: Some(shape),
    };
    match root.deserialize(&mut parser).and_then(|()| parser.end()) {
        Ok(()) => Ok(builder.nodes),
        Err(_) if builder.nodes.len() > limit => Err(Error::TooManyValues),
        Err(_) => Err(Error::Syntax),
    }
}

/// Follows serde_json through the text, since it does not tell where it is.
struct Builder<'a> {
    text: &'a str,
    /// The end of the last token that was read.
    at: usize,
    nodes: Vec<Node>,
    limit: usize,
}

impl Builder<'_> {
    fn next_token(&self) -> usize {
        let rest = &self.text.as_bytes()[self.at..];
        self.at
            + rest
                .iter()
                .take_while(|byte| matches!(byte, b' ' | b'\n' | b'\r' | b'\t' | b',' | b':'))
                .count()
    }

    fn pass(&mut self, value: &RawValue) -> Span {
        let start = value.get().as_ptr().addr() - self.text.as_ptr().addr();
        self.at = start + value.get().len();
        Span {
            start: start as u32,
            end: self.at as u32,
        }
    }
}

/// Reads one value. `node` comes with only its key filled in.
struct Reader<'r, 'a> {
    builder: &'r mut Builder<'a>,
    node: Node,
    /// None for a value that is left closed.
    shape: Option<&'r Shape>,
}

impl<'a> DeserializeSeed<'a> for Reader<'_, 'a> {
    type Value = ();

    fn deserialize<D: Deserializer<'a>>(self, parser: D) -> Result<(), D::Error> {
        let Self {
            builder,
            mut node,
            shape,
        } = self;
        let index = builder.nodes.len();
        builder.nodes.push(node);
        if index >= builder.limit {
            return Err(de::Error::custom("too many values"));
        }
        let start = builder.next_token();
        let is_element = node.key.range().is_empty() && index > 0;
        // No API has arrays in arrays, and leaving them closed bounds the depth by that of the shape.
        node.is_open = match builder.text.as_bytes().get(start) {
            Some(b'{') => shape.is_some(),
            Some(b'[') => shape.is_some() && !is_element,
            _ => false,
        };
        if let Some(shape) = shape
            && node.is_open
        {
            builder.at = start + 1;
            parser.deserialize_any(Children {
                builder: &mut *builder,
                shape,
            })?;
            builder.at = builder.next_token() + 1;
            node.value = Span {
                start: start as u32,
                end: builder.at as u32,
            };
            node.descendants = (builder.nodes.len() - index - 1) as u32;
        } else {
            node.value = builder.pass(de::Deserialize::deserialize(parser)?);
        }
        builder.nodes[index] = node;
        Ok(())
    }
}

struct Children<'r, 'a> {
    builder: &'r mut Builder<'a>,
    shape: &'r Shape,
}

impl<'a> Visitor<'a> for Children<'_, 'a> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object or an array")
    }

    fn visit_seq<A: SeqAccess<'a>>(self, mut elements: A) -> Result<(), A::Error> {
        let shape = Some(self.shape);
        while elements
            .next_element_seed(Reader {
                builder: self.builder,
                node: Node::default(),
                shape,
            })?
            .is_some()
        {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'a>>(self, mut members: A) -> Result<(), A::Error> {
        while let Some(key) = members.next_key::<&RawValue>()? {
            let name = Text(key.get().as_bytes());
            let is_plain = name.0.iter().all(|&byte| byte != b'\\');
            let is_named = |opened: &str| {
                if is_plain {
                    name.is(opened)
                } else {
                    name.decode() == opened
                }
            };
            let shape = self
                .shape
                .0
                .iter()
                .find(|(opened, _)| is_named(opened))
                .map(|(_, shape)| shape);
            let fingerprint = if is_plain {
                fingerprint(name.escaped())
            } else {
                ESCAPED
            };
            let node = Node {
                key: self.builder.pass(key),
                fingerprint,
                ..Node::default()
            };
            members.next_value_seed(Reader {
                builder: self.builder,
                node,
                shape,
            })?;
        }
        Ok(())
    }
}
