//! What the targets share.

use std::sync::{Arc, LazyLock};

use drawthru::api::{
    Dialect, PictureToolRunner, Request, completions::Completions, ollama::Ollama,
    responses::Responses,
};

/// Chat completions come first.
pub static DIALECTS: LazyLock<[Arc<dyn Dialect>; 3]> = LazyLock::new(|| {
    [
        Arc::new(Completions),
        Arc::new(Responses::new(PictureToolRunner::Us)),
        Arc::new(Ollama),
    ]
});

pub fn parse(dialect: &Arc<dyn Dialect>, body: &str) -> Option<Request> {
    Request::parse(dialect.clone(), body.to_owned().into(), None).ok()
}

/// A request that is valid in every dialect.
pub fn greeting(dialect: &Arc<dyn Dialect>) -> Request {
    parse(dialect, r#"{"messages":[{}],"input":"Hi","store":false}"#).unwrap()
}
