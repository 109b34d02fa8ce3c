//! The fields of a multipart form that is in memory.

use std::convert::Infallible;

use bytes::Bytes;
use futures_util::{FutureExt, stream};

/// Far more than any client sends. Each field costs more to read than its bytes do.
const MAX_FIELDS: usize = 1000;

/// Gives each field's name and content.
pub(super) struct Form {
    fields: multer::Multipart<'static>,
    fields_read: usize,
    /// An error is the last thing that a form gives.
    has_failed: bool,
}

impl Form {
    /// None when the body is not labelled as a multipart form.
    pub(super) fn new(content_type: &str, body: &Bytes) -> Option<Self> {
        let boundary = multer::parse_boundary(content_type).ok()?;
        let fields =
            multer::Multipart::new(stream::iter([Ok::<_, Infallible>(body.clone())]), boundary);
        Some(Self {
            fields,
            fields_read: 0,
            has_failed: false,
        })
    }
}

impl Iterator for Form {
    type Item = Result<(String, Bytes), String>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.has_failed {
            return None;
        }
        let next = async {
            let Some(field) = self.fields.next_field().await? else {
                return Ok(None);
            };
            let name = field.name().unwrap_or_default().to_owned();
            Ok::<_, multer::Error>(Some((name, field.bytes().await?)))
        };
        // All of the body is there, so nothing is ever waited for.
        let outcome = next.now_or_never()?.transpose()?;
        self.fields_read += 1;
        let field = match outcome {
            Ok(_) if self.fields_read > MAX_FIELDS => {
                Err(format!("it has more than {MAX_FIELDS} fields"))
            }
            Ok(field) => Ok(field),
            Err(why) => Err(why.to_string()),
        };
        self.has_failed = field.is_err();
        Some(field)
    }
}
