//! Reads one call by one syntax, from a text that may not be all there yet.

use serde_json::{Map, Value, value::RawValue};

use super::syntaxes::{Form, STRING_MARKS, Step};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Miss {
    /// The text ends where the call could go on.
    NeedsMore,
    NotACall,
}

/// Whether more text may follow.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::chat) enum TextState {
    Growing,
    Complete,
}

pub(super) struct Parser<'t> {
    pub(super) rest: &'t str,
    state: TextState,
    names: &'t [&'static str],
    /// What has been read so far, also when the rest of the call is missing.
    pub(super) name: Option<&'static str>,
    pub(super) arguments: Value,
}

impl<'t> Parser<'t> {
    pub(super) fn new(rest: &'t str, state: TextState, names: &'t [&'static str]) -> Self {
        Self {
            rest,
            state,
            names,
            name: None,
            arguments: Value::Null,
        }
    }

    pub(super) fn steps(&mut self, steps: &[Step]) -> Result<(), Miss> {
        for step in steps {
            match step {
                Step::Is(token) => self.token(token)?,
                Step::OneOf(tokens) => {
                    self.one_of(tokens)?;
                }
                Step::Maybe(steps) => {
                    self.maybe(|parser| parser.steps(steps))?;
                }
                Step::Name => self.name = Some(self.one_of(self.names)?),
                Step::Id => {
                    self.rest = self
                        .rest
                        .trim_start_matches(|c: char| c.is_ascii_alphanumeric() || "_-".contains(c))
                }
                Step::Arguments(Form::Json) => self.arguments = self.json()?,
                Step::Arguments(Form::Tagged(tags)) => self.arguments = self.tagged(tags)?.into(),
                Step::Arguments(Form::Listed {
                    open,
                    assign,
                    close,
                }) => self.arguments = self.listed(open, assign, close)?.into(),
            }
        }
        Ok(())
    }

    fn token(&mut self, token: &str) -> Result<(), Miss> {
        let rest = self.rest.trim_ascii_start();
        match rest.strip_prefix(token) {
            Some(after) => self.rest = after,
            None if token.starts_with(rest) => return Err(Miss::NeedsMore),
            None => return Err(Miss::NotACall),
        }
        Ok(())
    }

    fn one_of(&mut self, tokens: &[&'static str]) -> Result<&'static str, Miss> {
        let mut miss = Miss::NotACall;
        for token in tokens {
            match self.token(token) {
                Ok(()) => return Ok(token),
                Err(Miss::NeedsMore) => miss = Miss::NeedsMore,
                Err(Miss::NotACall) => {}
            }
        }
        Err(miss)
    }

    /// Returns whether `read` found what it reads. If not, nothing is consumed.
    fn maybe(&mut self, read: impl FnOnce(&mut Self) -> Result<(), Miss>) -> Result<bool, Miss> {
        let before = self.rest;
        match read(self) {
            Ok(()) => Ok(true),
            Err(Miss::NeedsMore) if self.state == TextState::Growing => Err(Miss::NeedsMore),
            Err(_) => {
                self.rest = before;
                Ok(false)
            }
        }
    }

    /// The text up to `end`, which is consumed too.
    fn until(&mut self, end: &str) -> Result<&'t str, Miss> {
        let (inside, after) = self.rest.split_once(end).ok_or(Miss::NeedsMore)?;
        self.rest = after;
        Ok(inside)
    }

    fn key(&mut self) -> Result<String, Miss> {
        let start = self.rest.trim_start().trim_start_matches('"');
        let after = start.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == '_');
        self.rest = after.trim_start_matches('"');
        match start.split_at(start.len() - after.len()).0 {
            _ if after.is_empty() => Err(Miss::NeedsMore),
            "" => Err(Miss::NotACall),
            key => Ok(key.to_owned()),
        }
    }

    fn json(&mut self) -> Result<Value, Miss> {
        let rest = self.rest.trim_start();
        if !(rest.is_empty() || rest.starts_with('{') || rest.starts_with("\"{") || rest == "\"") {
            return Err(Miss::NotACall);
        }
        let mut values = serde_json::Deserializer::from_str(rest).into_iter::<&RawValue>();
        let raw = match values.next() {
            Some(Ok(raw)) => raw,
            Some(Err(why)) if !why.is_eof() => return Err(Miss::NotACall),
            Some(Err(_)) | None => return Err(Miss::NeedsMore),
        };
        self.rest = rest.split_at(values.byte_offset()).1;
        let arguments = match serde_json::from_str(raw.get()) {
            Ok(Value::String(inner)) => serde_json::from_str(&inner),
            value => value,
        };
        arguments.map_err(|_| Miss::NotACall)
    }

    fn tagged(
        &mut self,
        [before_key, after_key, before_value, after_value]: &[&str; 4],
    ) -> Result<Map<String, Value>, Miss> {
        let mut arguments = Map::new();
        self.token(before_key)?;
        loop {
            let key = self.key()?;
            self.token(after_key)?;
            self.token(before_value)?;
            let value = untyped(&key, self.until(after_value)?);
            arguments.insert(key, value);
            if !self.maybe(|parser| parser.token(before_key))? {
                return Ok(arguments);
            }
        }
    }

    fn listed(
        &mut self,
        open: &str,
        assign: &str,
        close: &str,
    ) -> Result<Map<String, Value>, Miss> {
        let mut arguments = Map::new();
        self.token(open)?;
        while !self.maybe(|parser| parser.token(close))? {
            let key = self.key()?;
            self.token(assign)?;
            let value = match self.string()? {
                Some(string) => string.into(),
                None => untyped(&key, self.bare(assign, close)?),
            };
            arguments.insert(key, value);
            self.maybe(|parser| parser.token(","))?;
        }
        Ok(arguments)
    }

    /// A value between marks or quotes, if one follows.
    fn string(&mut self) -> Result<Option<String>, Miss> {
        for mark in STRING_MARKS {
            if self.maybe(|parser| parser.token(mark))? {
                return Ok(Some(self.until(mark)?.to_owned()));
            }
        }
        let mut letters = self.rest.trim_start().chars();
        let Some(quote @ ('"' | '\'')) = letters.next() else {
            return Ok(None);
        };
        let mut string = String::new();
        loop {
            match letters.next().ok_or(Miss::NeedsMore)? {
                '\\' => match letters.next().ok_or(Miss::NeedsMore)? {
                    'n' => string.push('\n'),
                    escaped @ ('\\' | '"' | '\'') => string.push(escaped),
                    other => string.extend(['\\', other]),
                },
                letter if letter == quote => break,
                letter => string.push(letter),
            }
        }
        self.rest = letters.as_str();
        Ok(Some(string))
    }

    /// A value with nothing around it. It ends with the list, or at a comma that has the next key after it.
    fn bare(&mut self, assign: &str, close: &str) -> Result<&'t str, Miss> {
        let (list, _) = self.rest.split_once(close).ok_or(Miss::NeedsMore)?;
        let has_key_after = |comma: &usize| {
            let mut next = Self::new(list.split_at(comma + 1).1, TextState::Complete, &[]);
            next.key().and_then(|_| next.token(assign)).is_ok()
        };
        let end = list
            .match_indices(',')
            .map(|(comma, _)| comma)
            .find(has_key_after)
            .unwrap_or(list.len());
        let (value, rest) = self.rest.split_at(end);
        self.rest = rest;
        Ok(value)
    }
}

/// A value that was written with no sign of its type.
fn untyped(key: &str, text: &str) -> Value {
    match text.trim().parse() {
        Ok(number) if key != "prompt" => Value::Number(number),
        _ => text.trim().into(),
    }
}
