//! OpenAI's Images API, and the likes of it: stable-diffusion.cpp's `txt2img`, and the route through which the command
//! line has a running drawthru draw.

mod buttons;
mod fields;

use std::{sync::Arc, time::Duration};

use buttons::Button;
use bytes::Bytes;
use fields::{Packaging, Wish};
use hyper::{
    Request, StatusCode,
    body::Incoming,
    header::{CONTENT_TYPE, HOST, HeaderMap, HeaderValue, USER_AGENT},
};
use serde_json::json;

use super::body;
use crate::{
    api,
    app::App,
    chat::{self, words::Sender},
    comfy,
    draw::{self, Commission, Drawing, Finished},
    net::{
        Failure, Response, Side, budget, error_body, header,
        outlet::{Exit, Medium, Outlet},
        typed,
    },
    pictures::{Call, Caller, Origin, link, preview},
    tasks, upstream,
    wire::splice::Runs,
    wording::tool,
    workflow::{Kind, Purpose, Workflow},
};

/// How long a failure can still have its own status. After that, white space keeps the client from giving up: proxies
/// commonly do so after a minute of silence.
const STATUS_WAIT: Duration = Duration::from_secs(45);

/// Which route a request came by.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Door {
    OpenAi(Purpose),
    /// `/sdapi/v1/txt2img`.
    Txt2Img,
    /// `/drawthru/draw`, where each field is an option as a person typed it.
    Own,
}

pub(super) async fn handle(
    app: &Arc<App>,
    request: Request<Incoming>,
    caller: Caller,
    door: Door,
) -> Response {
    app.metrics.image_requests.inc();
    let (head, body) = request.into_parts();
    let wish = match read(app, &head.headers, body, door).await {
        Ok(wish) => wish,
        Err(failure) => return refuse(failure),
    };
    let job = Job {
        app: app.clone(),
        headers: head.headers,
        caller,
        door,
        wish,
    };
    let outlet = Outlet::new(Medium::Json);
    outlet.keep_alive(Medium::Json, STATUS_WAIT);
    let work = {
        let outlet = outlet.clone();
        async move {
            match job.run().await {
                Ok(body) => outlet.end_with_json(HeaderMap::new(), body),
                Err(failure) if outlet.is_open() => {
                    let error = error_body(failure.side, &failure.message).to_string();
                    outlet.end_with_json(HeaderMap::new(), vec![error.into()])
                }
                Err(failure) => Exit::Respond(refuse(failure)),
            }
        }
    };
    outlet.respond(Box::pin(work)).await
}

/// The workflows that draw, the default first, in the form of OpenAI's list of models.
pub(super) fn list_workflows(app: &App) -> Response {
    app.catalog.note_demand();
    let snapshot = app.catalog.snapshot();
    let as_model = |workflow: &Workflow| json!({"id": workflow.name, "object": "model", "created": 0, "owned_by": "drawthru"});
    let models: Vec<_> = snapshot.defaults_for(Kind::Draw).map(as_model).collect();
    typed(
        StatusCode::OK,
        "application/json",
        json!({"object": "list", "data": models}).to_string(),
    )
}

fn refuse(failure: Failure) -> Response {
    // OpenAI's SDKs would otherwise draw twice more. Where nothing was drawn for want of room, they may.
    let may_retry =
        failure.side == Side::Proxy && failure.status == StatusCode::SERVICE_UNAVAILABLE;
    let mut response = failure.into_response();
    if !may_retry {
        response
            .headers_mut()
            .insert("x-should-retry", HeaderValue::from_static("false"));
    }
    response
}

async fn read(app: &App, headers: &HeaderMap, body: Incoming, door: Door) -> Result<Wish, Failure> {
    let body = body::read(body).await?;
    app.studio.vouch_for(headers).await?;
    let content_type = header(headers, CONTENT_TYPE).to_owned();
    let snapshot = app.catalog.snapshot();
    let agent = header(headers, USER_AGENT);
    let button = match door {
        Door::OpenAi(Purpose::Draw) if chat::may_be_open_webui(headers) => Some(Button::OpenWebUi),
        Door::Txt2Img if Sender::of(agent) == Sender::SillyTavern => Some(Button::SillyTavern),
        _ => None,
    };
    tasks::apart(body.len(), move || {
        Wish::read(&content_type, &body, door, button, &snapshot)
    })
    .await
}

struct Job {
    app: Arc<App>,
    headers: HeaderMap,
    caller: Caller,
    door: Door,
    wish: Wish,
}

/// The answer so far.
#[derive(Default)]
struct Results {
    /// The elements of the list of pictures, with commas between.
    entries: Runs,
    count: usize,
    /// What is missing, or is not as it was asked for.
    warnings: Vec<String>,
    /// For a person.
    summary: Option<String>,
}

impl Results {
    fn add(&mut self, entry: impl IntoIterator<Item = Bytes>) {
        self.entries.copy(if self.count > 0 { "," } else { "" });
        entry.into_iter().for_each(|run| self.entries.add(run));
        self.count += 1;
    }

    fn into_body(self, door: Door) -> Vec<Bytes> {
        let start = match door {
            Door::Txt2Img => r#"{"parameters":{},"info":"{}","images":["#.to_owned(),
            Door::OpenAi(_) | Door::Own => format!(r#"{{"created":{},"data":["#, api::now()),
        };
        let mut end = "]".to_owned();
        if !self.warnings.is_empty() {
            end += &format!(",\"warnings\":{}", json!(self.warnings));
        }
        if let Some(summary) = self.summary {
            end += &format!(",\"summary\":{}", json!(summary));
        }
        end.push('}');
        [start.into()]
            .into_iter()
            .chain(self.entries.finish())
            .chain([end.into()])
            .collect()
    }
}

impl Job {
    async fn run(self) -> Result<Vec<Bytes>, Failure> {
        let drawings: Vec<Drawing> = (0..self.wish.count)
            .map(|number| self.start(number))
            .collect();
        let mut results = Results {
            warnings: self.wish.warnings.clone(),
            ..Results::default()
        };
        let mut first_error = None;
        for drawing in drawings {
            match drawing.finish(drop).await {
                Ok(finished) => self.pack(&finished, &mut results).await,
                Err(error) => {
                    results
                        .warnings
                        .push(format!("one of the pictures was not drawn: {error}"));
                    first_error.get_or_insert(error);
                }
            }
        }
        // Pictures that exist are delivered, even if others of the n failed.
        match first_error {
            Some(error) if results.count == 0 => Err(failure(&error)),
            _ => Ok(results.into_body(self.door)),
        }
    }

    fn start(&self, number: u64) -> Drawing {
        let mut order = self.wish.order.clone();
        // One seed would give one picture n times.
        order.seed = order.seed.map(|seed| seed.wrapping_add(number));
        self.app.gpu.note_direct_drawing();
        let studio = &self.app.studio;
        studio.draw(Commission {
            order,
            sources: self.wish.sources.clone(),
            mask: self.wish.mask.clone(),
            reviewer: if self.door == Door::Own {
                None
            } else {
                studio.reviewer(None)
            },
            credentials: upstream::credentials(&self.headers),
            ..Commission::default()
        })
    }

    /// A picture that cannot be converted or stored is sent as it is, rather than lost.
    async fn pack(&self, finished: &Finished, results: &mut Results) {
        for warning in finished
            .warnings()
            .chain(finished.recipe.notes.mended.iter().cloned())
        {
            if !results.warnings.contains(&warning) {
                results.warnings.push(warning);
            }
        }
        if self.door == Door::Own {
            results.summary = Some(finished.summary());
        }
        let purpose = if self.wish.sources.is_empty() {
            Purpose::Draw
        } else {
            Purpose::Edit
        };
        let call = Call {
            id: Call::new_id(),
            name: tool::name_for(purpose).into(),
            arguments: json!({"prompt": finished.order.prompt}).to_string(),
            result: finished.tool_result(),
            signature: None,
        };
        let record = finished.record(call, Origin::new(&self.caller));
        for (id, picture) in &finished.pictures {
            let format = match self.wish.packaging {
                Packaging::Base64(format) => format.unwrap_or(picture.format),
                Packaging::Url => match self.app.store.save(*id, picture, &record).await {
                    Ok(()) => {
                        let url = link::url(
                            &self.app.config,
                            header(&self.headers, HOST),
                            &self.headers,
                            *id,
                        );
                        results.add([json!({"url": url}).to_string().into()]);
                        continue;
                    }
                    Err(why) => {
                        results.warnings.push(format!(
                            "a picture could not be stored ({}), so it comes as b64_json",
                            why.kind()
                        ));
                        picture.format
                    }
                },
            };
            let encoded =
                picture
                    .clone()
                    .process(move |picture| match preview::convert(&picture, format) {
                        Ok(converted) => (converted.base64(), None),
                        Err(why) => (picture.base64(), Some(why.to_string())),
                    });
            let (data, warning) = encoded.await;
            results.warnings.extend(warning);
            let (before, after) = match self.door {
                Door::Txt2Img => ("\"", "\""),
                Door::OpenAi(_) | Door::Own => ("{\"b64_json\":\"", "\"}"),
            };
            results.add([before.into(), budget::count(data), after.into()]);
        }
    }
}

fn failure(error: &draw::Error) -> Failure {
    let (status, side) = match error {
        draw::Error::NoPrompt
        | draw::Error::LongPrompt
        | draw::Error::Invalid(_)
        | draw::Error::NoWorkflow(_) => (StatusCode::BAD_REQUEST, Side::Client),
        draw::Error::Busy => (StatusCode::TOO_MANY_REQUESTS, Side::Comfy),
        draw::Error::Gpu(_) => (StatusCode::SERVICE_UNAVAILABLE, Side::Upstream),
        draw::Error::Comfy(comfy::Error::Stalled(_) | comfy::Error::Slow) => {
            (StatusCode::GATEWAY_TIMEOUT, Side::Comfy)
        }
        draw::Error::Comfy(_) | draw::Error::OutOfMemory(_) => {
            (StatusCode::BAD_GATEWAY, Side::Comfy)
        }
        draw::Error::Crashed => (StatusCode::INTERNAL_SERVER_ERROR, Side::Proxy),
    };
    Failure::new(status, side, error)
}
