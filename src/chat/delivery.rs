//! Stores a picture and puts it in the answer, in the form that this client shows.

use hyper::header::USER_AGENT;

use super::Chat;
use crate::{
    config::Delivery,
    net::header,
    pictures::{Id, Picture, Record, link, preview},
    tasks::blocking,
    wording::user as say,
};

/// As base64, with its event around it, this stays under the 131,072 bytes that aiohttp allows a line.
const ATTACHMENT: usize = 96_000;
/// A frontend's tab freezes for many seconds over a megabyte of markdown. The link leads to the original.
const INLINE: usize = 256 * 1024;

async fn data_url(picture: &Picture, limit: usize) -> Option<String> {
    let picture = picture.clone();
    blocking(move || preview::within(&picture, limit).ok().map(|fitted| fitted.data_url())).await
}

impl Chat<'_> {
    fn is_open_webui(&self) -> bool {
        let (headers, request) = (&self.client.headers, &self.conversation.request);
        let has_its_tools =
            ["get_current_timestamp", "calculate_timestamp", "search_chats"].iter().any(|name| request.has_tool(name));
        headers.keys().any(|name| name.as_str().starts_with("x-openwebui-"))
            || (header(headers, USER_AGENT).contains("aiohttp") && has_its_tools)
    }

    fn delivery(&self) -> Delivery {
        let config = &self.studio.config;
        match self.client.delivery.unwrap_or(config.draw.delivery) {
            // No client reads an attachment in an answer that is not streamed.
            Delivery::Auto | Delivery::Attachment if !self.answer.streamed => Delivery::Link,
            // Open WebUI calls from its server, so our address is no guide to what its user's browser can reach.
            Delivery::Auto if config.public_url.is_none() && self.is_open_webui() => Delivery::Attachment,
            chosen => chosen,
        }
    }

    pub(super) async fn deliver(&mut self, id: Id, picture: &Picture, record: &Record) {
        let alt = say::alt(record.prompt());
        if let Err(why) = self.studio.store.save(id, picture, record).await {
            tracing::error!("a picture could not be saved in {}: {why}", self.studio.config.pictures.dir.display());
            self.say(&format!("![{alt}]({})", picture.data_url()));
            return self.say(&say::not_saved(&why));
        }
        let url =
            link::url(&self.studio.config, self.client.host.to_str().unwrap_or_default(), &self.client.headers, id);
        let open = format!("[{}]({url})", say::OPEN);
        let delivery = self.delivery();
        let data = match delivery {
            Delivery::Attachment => data_url(picture, ATTACHMENT).await,
            Delivery::Inline => data_url(picture, INLINE).await,
            _ => None,
        };
        match data {
            Some(data) if delivery == Delivery::Attachment => {
                self.answer.attach(&data);
                self.say(&open);
            }
            data => self.say(&format!("![{alt}]({})\n\n{open}", data.as_ref().unwrap_or(&url))),
        }
    }
}
