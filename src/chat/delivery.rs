//! Stores a picture and puts it in the answer, in the form that this client shows.

use hyper::header::{HeaderMap, USER_AGENT};

use super::{Client, Services, output::Output};
use crate::{
    api::{Drawn, Framing, OpenWebUiTakes, Request},
    config::Delivery,
    net::header,
    pictures::{Format, Id, Picture, Record, link, preview},
    wording::user as to_user,
};

/// As base64, with its event around it, this stays under the 131,072 bytes that aiohttp allows a line.
const ATTACHMENT: usize = 96_000;
/// A frontend's tab freezes for many seconds over a megabyte of markdown. The link leads to the original.
const INLINE: usize = 256 * 1024;
/// Tools that Open WebUI sends with every chat.
const OPEN_WEBUI_TOOLS: [&str; 3] = [
    "get_current_timestamp",
    "calculate_timestamp",
    "search_chats",
];

async fn data_url(picture: &Picture, limit: usize) -> Option<String> {
    picture
        .clone()
        .process(move |picture| {
            preview::within(&picture, limit)
                .ok()
                .map(|fitted| fitted.data_url())
        })
        .await
}

fn has_open_webui_headers(headers: &HeaderMap) -> bool {
    headers
        .keys()
        .any(|name| name.as_str().starts_with("x-openwebui-"))
}

/// By default Open WebUI names only its HTTP library, which a script may use too.
fn uses_aiohttp(headers: &HeaderMap) -> bool {
    header(headers, USER_AGENT).contains("aiohttp")
}

/// Whether the headers could be Open WebUI's.
pub fn may_be_open_webui(headers: &HeaderMap) -> bool {
    has_open_webui_headers(headers) || uses_aiohttp(headers)
}

fn is_open_webui(client: &Client, request: &Request) -> bool {
    let has_its_tools = || OPEN_WEBUI_TOOLS.iter().any(|name| request.has_tool(name));
    has_open_webui_headers(&client.headers) || (uses_aiohttp(&client.headers) && has_its_tools())
}

/// Whether the answer can have Open WebUI's status line, and the client will show it.
pub(super) fn takes_extras(client: &Client, request: &Request, framing: Framing) -> bool {
    framing == Framing::Stream
        && request.dialect.features().open_webui == OpenWebUiTakes::Extras
        && is_open_webui(client, request)
}

pub(super) struct Courier<'c> {
    pub services: &'c Services,
    pub client: &'c Client,
    pub request: &'c Request,
}

impl Courier<'_> {
    fn form(&self, framing: Framing) -> Delivery {
        let config = &self.services.config;
        let chosen = match self.client.delivery.unwrap_or(config.draw.delivery) {
            // Open WebUI calls from its server, so our address is no guide to what its user's browser can reach.
            Delivery::Auto
                if config.public_url.is_none() && is_open_webui(self.client, self.request) =>
            {
                Delivery::Attachment
            }
            chosen => chosen,
        };
        match (chosen, framing, self.request.dialect.features().open_webui) {
            // No client reads an attachment in an answer that is not streamed.
            (Delivery::Attachment, Framing::Whole, _)
            | (Delivery::Attachment, _, OpenWebUiTakes::Links) => Delivery::Link,
            (Delivery::Attachment, _, OpenWebUiTakes::InlineData) => Delivery::Inline,
            _ => chosen,
        }
    }

    /// The picture for a client that has listed the API's own tool for pictures: whole, in the format that it has set.
    async fn as_tool_result(&self, picture: &Picture) -> Option<String> {
        let tool = self.request.settings.picture_tool.as_ref()?;
        let format = tool
            .format
            .as_deref()
            .and_then(Format::named)
            .unwrap_or(Format::Png);
        let encode = move |picture: Picture| {
            preview::convert(&picture, format)
                .unwrap_or(picture)
                .data_url()
        };
        Some(picture.clone().process(encode).await)
    }

    /// The link is sent only once the picture and its record are on disk.
    pub(super) async fn deliver(
        &self,
        id: Id,
        picture: &Picture,
        record: &Record,
        output: &mut Output,
    ) {
        let config = &self.services.config;
        let alt = to_user::alt(record.prompt());
        output.has_picture = true;
        let mut drawn = Drawn {
            url: None,
            workflow: record.workflow.clone(),
            seed: record.seed(),
            width: picture.size.0,
            height: picture.size.1,
            prompt: record.prompt().to_owned(),
        };
        if let Err(why) = self.services.store.save(id, picture, record).await {
            tracing::error!(
                "a picture could not be saved in {}: {why}",
                config.pictures.dir.display()
            );
            let data = picture.clone().process(|picture| picture.data_url()).await;
            output.answer.list(drawn);
            output.say(&format!("![{alt}]({data})"));
            return output.say(&to_user::not_saved(&why));
        }
        let url = link::url(
            config,
            self.client.host.to_str().unwrap_or_default(),
            &self.client.headers,
            id,
        );
        drawn.url = Some(url.clone());
        output.answer.list(drawn.clone());
        let mut attached = self.as_tool_result(picture).await;
        let mut shown = None;
        if attached.is_none() {
            match self.form(output.answer.framing()) {
                Delivery::Attachment => attached = data_url(picture, ATTACHMENT).await,
                Delivery::Inline => shown = data_url(picture, INLINE).await,
                Delivery::Auto | Delivery::Link => {}
            }
        }
        let open = format!("[{}]({url})", to_user::OPEN);
        match attached {
            Some(data) => {
                output.answer.attach(&drawn, &data);
                output.say(&open);
            }
            None => output.say(&format!("![{alt}]({})\n\n{open}", shown.unwrap_or(url))),
        }
    }
}
