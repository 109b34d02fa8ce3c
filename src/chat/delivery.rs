//! Stores a picture and puts it in the answer, in the form that this client shows.

use hyper::header::USER_AGENT;

use super::{Client, Services, output::Output};
use crate::{
    api::{Framing, completions::Request},
    config::Delivery,
    net::header,
    pictures::{Id, Picture, Record, link, preview},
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

pub(super) fn is_open_webui(client: &Client, request: &Request) -> bool {
    client
        .headers
        .keys()
        .any(|name| name.as_str().starts_with("x-openwebui-"))
        || (header(&client.headers, USER_AGENT).contains("aiohttp")
            && OPEN_WEBUI_TOOLS.iter().any(|name| request.has_tool(name)))
}

pub(super) struct Courier<'c> {
    pub services: &'c Services,
    pub client: &'c Client,
    pub request: &'c Request,
}

impl Courier<'_> {
    fn form(&self, framing: Framing) -> Delivery {
        let config = &self.services.config;
        match self.client.delivery.unwrap_or(config.draw.delivery) {
            // No client reads an attachment in an answer that is not streamed.
            Delivery::Auto | Delivery::Attachment if framing == Framing::Whole => Delivery::Link,
            // Open WebUI calls from its server, so our address is no guide to what its user's browser can reach.
            Delivery::Auto
                if config.public_url.is_none() && is_open_webui(self.client, self.request) =>
            {
                Delivery::Attachment
            }
            chosen => chosen,
        }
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
        if let Err(why) = self.services.store.save(id, picture, record).await {
            tracing::error!(
                "a picture could not be saved in {}: {why}",
                config.pictures.dir.display()
            );
            let data = picture.clone().process(|picture| picture.data_url()).await;
            output.say(&format!("![{alt}]({data})"));
            return output.say(&to_user::not_saved(&why));
        }
        let url = link::url(
            config,
            self.client.host.to_str().unwrap_or_default(),
            &self.client.headers,
            id,
        );
        let open = format!("[{}]({url})", to_user::OPEN);
        let mut shown = None;
        match self.form(output.answer.framing()) {
            Delivery::Attachment => {
                if let Some(data) = data_url(picture, ATTACHMENT).await {
                    output.answer.attach(&data);
                    return output.say(&open);
                }
            }
            Delivery::Inline => shown = data_url(picture, INLINE).await,
            Delivery::Auto | Delivery::Link => {}
        }
        output.say(&format!("![{alt}]({})\n\n{open}", shown.unwrap_or(url)));
    }
}
