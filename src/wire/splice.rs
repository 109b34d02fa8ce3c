//! Edits to a JSON document that leave the rest of its bytes as they are, and do not even copy the long runs.

use std::ops::Range;

use bytes::{Bytes, BytesMut};

use super::json::Json;

/// A run shorter than this is cheaper to copy than to send by itself.
const COPY_BELOW: usize = 16 * 1024;

/// Bytes in order, of which the long runs are shared with where they came from.
#[derive(Default)]
pub struct Runs {
    done: Vec<Bytes>,
    short: BytesMut,
}

impl Runs {
    pub fn copy(&mut self, bytes: impl AsRef<[u8]>) {
        self.short.extend_from_slice(bytes.as_ref());
    }

    /// Adds a part of `source`, which is copied only if it is short.
    pub fn share(&mut self, source: &Bytes, range: Range<usize>) {
        if range.len() < COPY_BELOW {
            self.copy(&source[range]);
        } else {
            self.done
                .extend([self.short.split().freeze(), source.slice(range)]);
        }
    }

    /// Adds bytes, which are copied only if they are few.
    pub fn add(&mut self, bytes: impl Into<Bytes>) {
        let bytes = bytes.into();
        self.share(&bytes, 0..bytes.len());
    }

    /// A JSON array of these elements.
    pub fn array(elements: impl IntoIterator<Item = Bytes>) -> Vec<Bytes> {
        let mut runs = Self::default();
        runs.copy("[");
        for (place, element) in elements.into_iter().enumerate() {
            runs.copy(if place > 0 { "," } else { "" });
            runs.add(element);
        }
        runs.copy("]");
        runs.finish()
    }

    pub fn finish(mut self) -> Vec<Bytes> {
        self.done.push(self.short.freeze());
        self.done.retain(|run| !run.is_empty());
        self.done
    }
}

/// The edits to one document. The values handed in must come from `source`, and must not overlap.
pub struct Splices<'a> {
    source: &'a Bytes,
    edits: Vec<(Range<usize>, Bytes)>,
}

impl<'a> Splices<'a> {
    pub fn new(source: &'a Bytes) -> Self {
        Self {
            source,
            edits: Vec::with_capacity(8),
        }
    }

    fn insert(&mut self, at: usize, raw: impl IntoIterator<Item = Bytes>) {
        self.edits.extend(raw.into_iter().map(|run| (at..at, run)));
    }

    /// Puts these runs in the place of a value.
    pub fn replace(&mut self, value: Json, raw: impl IntoIterator<Item = Bytes>) {
        self.replace_all(value, value, raw);
    }

    /// Puts these runs in the place of an array's elements from `first` to `last`.
    pub fn replace_all(&mut self, first: Json, last: Json, raw: impl IntoIterator<Item = Bytes>) {
        self.insert(first.range().start, raw);
        self.edits
            .push((first.range().start..last.range().end, Bytes::new()));
    }

    /// Adds to the end of an object or array that is not empty.
    pub fn append(&mut self, container: Json, raw: impl IntoIterator<Item = Bytes>) {
        self.insert(
            container.range().end - 1,
            [Bytes::from_static(b",")].into_iter().chain(raw),
        );
    }

    /// Sets a member of an object that is not empty. `key` must need no escaping.
    pub fn set(&mut self, object: Json, key: &'static str, raw: impl IntoIterator<Item = Bytes>) {
        match object.member(key) {
            Some(old) => self.replace(old, raw),
            None => self.append(
                object,
                ["\"", key, "\":"].map(Bytes::from).into_iter().chain(raw),
            ),
        }
    }

    /// The edited document.
    pub fn finish(mut self) -> Vec<Bytes> {
        self.edits.sort_by_key(|(range, _)| range.start);
        let size = self.source.len() + self.edits.iter().map(|(_, raw)| raw.len()).sum::<usize>();
        let mut runs = Runs {
            done: Vec::new(),
            short: BytesMut::with_capacity(size.min(COPY_BELOW)),
        };
        let mut at = 0;
        for (range, raw) in &self.edits {
            runs.share(self.source, at..range.start);
            runs.share(raw, 0..raw.len());
            at = range.end;
        }
        runs.share(self.source, at..self.source.len());
        runs.finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::json::{Document, Shape};

    #[test]
    fn values_keep_their_bytes_through_an_edit() {
        let source = Bytes::from(
            r#" { "t": 0.70, "list" : [ { "a": "\ud83d" } , [ ] , { } ], "n":18446744073709551616 } "#,
        );
        let document = Document::parse(&source, &Shape(&[("list", Shape::FLAT)])).unwrap();
        let root = document.root();
        let mut splices = Splices::new(&source);
        splices.set(root, "tools", ["[".into(), "]".into()]);
        splices.set(root, "t", ["1".into(), ".50".into()]);
        splices.replace(root.items("list").nth(1).unwrap(), ["7".into()]);
        splices.append(root.get("list").unwrap(), ["8".into()]);
        assert_eq!(
            String::from_utf8(splices.finish().concat()).unwrap(),
            r#" { "t": 1.50, "list" : [ { "a": "\ud83d" } , 7 , { } ,8], "n":18446744073709551616 ,"tools":[]} "#
        );
    }

    #[test]
    fn the_last_member_can_be_set_before_or_after_another_is_added() {
        let source = Bytes::from(r#"{"a":0}"#);
        let document = Document::parse(&source, &Shape::FLAT).unwrap();
        for keys in [["a", "b"], ["b", "a"]] {
            let mut splices = Splices::new(&source);
            for key in keys {
                splices.set(document.root(), key, ["1".into()]);
            }
            assert_eq!(splices.finish().concat(), br#"{"a":1,"b":1}"#);
        }
    }
}
