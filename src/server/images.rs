//! OpenAI's Images API.

use std::{convert::Infallible, sync::Arc};

use bytes::Bytes;
use hyper::{
    Request, StatusCode,
    body::Incoming,
    header::{CONTENT_TYPE, HOST, HeaderMap, HeaderValue},
};
use serde_json::{Value, json};

use super::body;
use crate::{
    chat::command::parse_size,
    comfy,
    draw::{self, Arguments, Finished, Order, Studio, given_seed, given_text},
    net::Side,
    net::{Failure, Response, header, typed},
    openai::{self, json as raw},
    pictures::{Call, Caller, Format, Origin, Picture, link, preview},
    tasks::blocking,
    upstream,
    wording::tool,
    workflow::Param,
};

const MAX_N: u64 = 10;

fn bad(message: impl ToString) -> Failure {
    Failure::client(StatusCode::BAD_REQUEST, message)
}

pub(super) async fn handle(studio: &Arc<Studio>, request: Request<Incoming>, caller: Caller, edits: bool) -> Response {
    answer(studio, request, caller, edits).await.unwrap_or_else(|failure| {
        // OpenAI's SDKs would otherwise draw twice more.
        let mut response = failure.into_response();
        response.headers_mut().insert("x-should-retry", HeaderValue::from_static("false"));
        response
    })
}

/// What was asked for, from JSON or from a form.
#[derive(Default)]
struct Fields {
    values: Arguments,
    images: Vec<Picture>,
}

impl Fields {
    async fn read(headers: &HeaderMap, body: Bytes) -> Result<Self, Failure> {
        let Ok(boundary) = multer::parse_boundary(header(headers, CONTENT_TYPE)) else {
            return blocking(move || Self::from_json(&body)).await;
        };
        let mut form = multer::Multipart::new(futures_util::stream::iter([Ok::<_, Infallible>(body)]), boundary);
        let mut fields = Self::default();
        let broken = |why| bad(format!("the form cannot be read: {why}"));
        while let Some(field) = form.next_field().await.map_err(broken)? {
            let name = field.name().unwrap_or_default().to_owned();
            let bytes = field.bytes().await.map_err(broken)?;
            if name == "image" || name.starts_with("image[") {
                fields.images.push(Picture::new(bytes).map_err(bad)?);
            } else {
                fields.values.insert(name, String::from_utf8_lossy(&bytes).into());
            }
        }
        Ok(fields)
    }

    fn from_json(body: &[u8]) -> Result<Self, Failure> {
        let values: Arguments =
            serde_json::from_slice(body).map_err(|why| bad(format!("the body is not a JSON object: {why}")))?;
        let listed =
            values.get("images").and_then(Value::as_array).into_iter().flatten().map(|image| &image["image_url"]);
        let urls = listed.chain(values.get("image")).filter_map(Value::as_str);
        let images = urls.map(|url| Picture::from_data_url(url).map_err(bad)).collect::<Result<_, _>>()?;
        Ok(Self { values, images })
    }

    fn text(&self, key: &str) -> Option<String> {
        given_text(&self.values, key).filter(|text| text != "auto")
    }

    fn arguments(&self, studio: &Studio, edits: bool) -> Result<Arguments, Failure> {
        let own = Param::ALL.into_iter().filter(|param| !matches!(param, Param::Model | Param::Image)).map(Param::name);
        let mut arguments: Arguments =
            own.filter_map(|name| Some((name.to_owned(), self.values.get(name)?.clone()))).collect();
        arguments.extend(self.text("negative_prompt").map(|negative| ("negative".into(), negative.into())));
        if let Some(size) = self.text("size") {
            let (width, height) =
                parse_size(&size).ok_or_else(|| bad(format!("size must be like 1024x1024, or auto, not {size:?}")))?;
            arguments.extend([("width".into(), width.into()), ("height".into(), height.into())]);
        }
        // Clients send OpenAI's names, or none, and those mean the default.
        if let Some(model) = self.text("model") {
            let shelf = studio.catalog.shelf();
            let named = [model.clone(), format!("{model}-edit")]
                .into_iter()
                .find(|name| shelf.named(name).is_some_and(|workflow| workflow.edits() == edits));
            arguments.insert(if named.is_some() { "workflow" } else { "model" }.into(), named.unwrap_or(model).into());
        }
        Ok(arguments)
    }
}

async fn answer(
    studio: &Arc<Studio>,
    request: Request<Incoming>,
    caller: Caller,
    edits: bool,
) -> Result<Response, Failure> {
    let (head, body) = request.into_parts();
    studio.vouch_for(&head.headers).await?;
    let fields = Fields::read(&head.headers, body::read(body).await?).await?;
    let source = match (edits, fields.images.as_slice()) {
        (false, _) => None,
        (true, [only]) => Some(only),
        (true, images) => return Err(bad(format!("an edit takes one image, and this has {}", images.len()))),
    };
    if fields.text("mask").is_some() || fields.text("stream").is_some_and(|stream| stream == "true") {
        return Err(bad("mask and stream are not supported"));
    }
    let count = fields.text("n").map_or(Some(1), |n| n.parse().ok()).filter(|n| (1..=MAX_N).contains(n));
    let count = count.ok_or_else(|| bad(format!("n must be from 1 to {MAX_N}")))?;
    let format = fields
        .text("output_format")
        .map(|name| Format::named(&name).ok_or_else(|| bad("output_format must be png, jpeg or webp")))
        .transpose()?;
    let as_url = match fields.text("response_format").as_deref() {
        None | Some("b64_json") => false,
        Some("url") => true,
        Some(_) => return Err(bad("response_format must be b64_json or url")),
    };
    let arguments = fields.arguments(studio, edits)?;
    let start = |number| {
        let mut arguments = arguments.clone();
        // One seed would give one picture n times.
        arguments.extend(given_seed(&arguments).map(|seed| ("seed".into(), seed.wrapping_add(number).into())));
        let credentials = upstream::credentials(&head.headers);
        studio.draw(Order {
            arguments,
            source: source.cloned(),
            typed: false,
            reviewer: studio.reviewer(None),
            credentials,
        })
    };
    let (mut data, mut fault) = (Vec::new(), None);
    for drawing in (0..count).map(start).collect::<Vec<_>>() {
        match drawing.finish(drop).await {
            Ok(finished) => {
                data.extend(entries(studio, &head.headers, &caller, &finished, format, as_url, edits).await)
            }
            Err(error) => fault = fault.or(Some(error)),
        }
    }
    // Pictures that exist are delivered, even if others of the n failed.
    if let Some(error) = fault.filter(|_| data.is_empty()) {
        return Err(failure(&error));
    }
    Ok(typed(
        StatusCode::OK,
        "application/json",
        raw::object([("created", &*openai::now().to_string()), ("data", &raw::array(&data))]),
    ))
}

/// A picture that cannot be converted or stored is sent as it is, rather than lost.
async fn entries(
    studio: &Studio,
    headers: &HeaderMap,
    caller: &Caller,
    finished: &Finished,
    format: Option<Format>,
    as_url: bool,
    edits: bool,
) -> Vec<String> {
    let name = if edits { tool::EDIT_NAME } else { tool::DRAW_NAME }.into();
    let arguments = json!({"prompt": finished.prompt()}).to_string();
    let call = Call { id: Call::new_id(), name, arguments, result: finished.tool_result(), extra_content: None };
    let record = finished.record(call, Origin::new(caller));
    let mut entries = Vec::new();
    for (id, picture) in finished.pictures.iter().cloned() {
        if as_url && studio.store.save(id, &picture, &record).await.is_ok() {
            entries.push(json!({"url": link::url(&studio.config, header(headers, HOST), headers, id)}).to_string());
        } else {
            let data = blocking(move || {
                format.and_then(|format| preview::convert(&picture, format).ok()).unwrap_or(picture).base64()
            })
            .await;
            entries.push(["{\"b64_json\":\"", &data, "\"}"].concat());
        }
    }
    entries
}

fn failure(error: &draw::Error) -> Failure {
    let (status, side) = match error {
        draw::Error::NoPrompt | draw::Error::Invalid(_) | draw::Error::NoWorkflow(_) => {
            (StatusCode::BAD_REQUEST, Side::Client)
        }
        draw::Error::Busy => (StatusCode::TOO_MANY_REQUESTS, Side::Comfy),
        draw::Error::Gpu(_) => (StatusCode::SERVICE_UNAVAILABLE, Side::Upstream),
        draw::Error::Comfy(comfy::Error::Stalled(_) | comfy::Error::Slow) => (StatusCode::GATEWAY_TIMEOUT, Side::Comfy),
        draw::Error::Comfy(_) | draw::Error::OutOfMemory(_) => (StatusCode::BAD_GATEWAY, Side::Comfy),
        draw::Error::Crashed => (StatusCode::INTERNAL_SERVER_ERROR, Side::Proxy),
    };
    Failure::new(status, side, error)
}
