//! What a request asks for.

use super::PictureToolRunner;
use crate::{
    api::{
        Role, Unreadable,
        messages::role_of,
        request::{Kind, PictureTool, Room, Settings, Turns},
    },
    wire::json::{Json, Shape},
};

const PARTS: Shape = Shape(&[("image_url", Shape::FLAT)]);
pub(super) const SHAPE: Shape = Shape(&[
    ("input", Shape(&[("content", PARTS), ("output", PARTS)])),
    ("tools", Shape(&[("function", Shape::FLAT)])),
    ("tool_choice", Shape::FLAT),
    ("text", Shape(&[("format", Shape::FLAT)])),
]);

/// What an item of the input is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ItemKind {
    Message(Role),
    Reasoning,
    /// A call to any kind of tool.
    Call,
    /// What a tool of the client's has answered.
    Result,
    /// A reference to an earlier item, or a kind that we do not know.
    Other,
}

impl ItemKind {
    pub(super) fn of(item: Json) -> Self {
        match item.text_at("type").escaped() {
            b"message" | b"" if item.get("role").is_some() => Self::Message(role_of(item)),
            b"reasoning" => Self::Reasoning,
            kind if kind.ends_with(b"_call") => Self::Call,
            kind if kind.ends_with(b"_output") || kind.ends_with(b"_response") => Self::Result,
            _ => Self::Other,
        }
    }
}

pub(super) fn is_picture_tool(tool: Json) -> bool {
    tool.text_at("type").is("image_generation")
}

pub(super) fn read(
    request: Json,
    turns: &mut Turns,
    runner: PictureToolRunner,
) -> Result<Settings, Unreadable> {
    if let Some(input) = request.get("input").filter(|input| input.text().is_some()) {
        turns.begin(Role::User, input);
        turns.add_content(Some(input));
    }
    for item in request.items("input") {
        read_item(item, turns);
    }
    let mut settings = Settings::of(request);
    let listed = request.items("tools").find(|tool| is_picture_tool(*tool));
    if runner == PictureToolRunner::Us
        && let Some(tool) = listed
    {
        settings.has_tools = !request.items("tools").all(is_picture_tool);
        let is_forced = request.get("tool_choice").is_some_and(|choice| {
            is_picture_tool(choice) || (choice.is("\"required\"") && !settings.has_tools)
        });
        settings.picture_tool = Some(PictureTool {
            is_forced,
            ..read_picture_tool(tool)?
        });
    }
    let choice = request
        .get("tool_choice")
        .filter(|choice| !choice.is("\"auto\"") && !settings.forces_picture());
    let may_choose_picture_tool =
        choice.is_some_and(|choice| !choice.is("\"none\"") && choice.get("name").is_none());
    if settings.picture_tool.is_some() && may_choose_picture_tool {
        let why = "beside the image_generation tool, tool_choice must be auto, none or one tool";
        return Err(Unreadable::Refused(why.into()));
    }
    settings.bypasses_us = request.get("conversation").is_some()
        || request
            .get("background")
            .is_some_and(|background| background.is("true"));
    let bars_tools = choice.is_some()
        || request.get("tools").is_some_and(|tools| !tools.is_array())
        || (listed.is_some() && runner == PictureToolRunner::Upstream)
        || settings.bypasses_us;
    let format = request.get("text").and_then(|text| text.get("format"));
    if format.is_some_and(|format| !format.text_at("type").is("text")) {
        settings.room = Room::Nothing;
    } else if bars_tools {
        settings.room = Room::Notes;
    }
    Ok(settings)
}

/// All items of the assistant's that follow each other are one turn.
fn read_item(item: Json, turns: &mut Turns) {
    let kind = ItemKind::of(item);
    match kind {
        ItemKind::Result => {
            turns.begin(Role::Tool, item);
            turns.add_content(item.get("output"));
        }
        ItemKind::Message(role) if role != Role::Assistant => {
            turns.begin(role, item);
            turns.add_content(item.get("content"));
        }
        ItemKind::Message(_) | ItemKind::Reasoning | ItemKind::Call | ItemKind::Other => {
            if turns.latest_role() != Some(Role::Assistant) {
                turns.begin(Role::Assistant, item);
            }
            turns.add(Kind::Item, item, None);
            match kind {
                ItemKind::Message(_) => turns.add_content(item.get("content")),
                ItemKind::Call => turns.add(Kind::Call, item, None),
                _ => {}
            }
        }
    }
}

fn read_picture_tool(tool: Json) -> Result<PictureTool, Unreadable> {
    let refuse = |why: &str| Unreadable::Refused(format!("the image_generation tool {why}"));
    if tool.get("input_image_mask").is_some() {
        return Err(refuse(
            "takes no input_image_mask here; /v1/images/edits takes a mask",
        ));
    }
    if tool.text_at("background").is("transparent") {
        return Err(refuse("cannot give a transparent background"));
    }
    let size = match &*tool.text_at("size").decode() {
        "" | "auto" => None,
        size => {
            let sides = size
                .split_once('x')
                .and_then(|(width, height)| Some((width.parse().ok()?, height.parse().ok()?)));
            Some(sides.ok_or_else(|| refuse("takes a size such as 1024x1024"))?)
        }
    };
    let format = match &*tool.text_at("output_format").decode() {
        "" => None,
        format @ ("png" | "jpeg" | "webp") => Some(format.to_owned()),
        _ => return Err(refuse("takes png, jpeg or webp for its output_format")),
    };
    Ok(PictureTool {
        size,
        format,
        is_forced: false,
    })
}
