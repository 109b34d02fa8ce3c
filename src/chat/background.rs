//! Requests that a frontend makes for itself: titles, tags, follow-ups, summaries. They must never draw.

use crate::openai::{message, request::ChatRequest};

/// How the last message begins.
const OPENINGS: [&str; 7] = [
    // Chatbox
    "Based on the chat history, give this conversation a name",
    // NextChat
    "Please generate a four to five word title",
    "Summarize the discussion briefly in 200 words",
    // LibreChat
    "Provide a concise, 5-word-or-less title",
    // SillyTavern
    "Ignore previous instructions. Summarize the most",
    // Open WebUI's emoji, and its merging of answers
    "Your task is to reflect the speaker",
    "You have been provided with a set of responses",
];

pub(super) fn is_background(request: &ChatRequest) -> bool {
    let messages = request.messages();
    let start = |message| message::texts(message).next().unwrap_or_default().trim_start_matches("\\n");
    let (first, last) = (messages.first().map_or("", start), messages.last().map_or("", start));
    let aside = !request.streamed && messages.len() <= 2;
    // Open WebUI's RAG template also begins "### Task:", but it wraps a real turn, around a context.
    let is_task = last.starts_with("### Task:") && !last.contains("/context>");
    // A template that an admin rewrote, Open WebUI's own choosing of tools, and Hugging Face's chat-ui.
    let quotes_a_chat = last.trim_end_matches("\\n").ends_with("/chat_history>")
        || first.starts_with("Available Tools: ")
        || last.starts_with("User message:");
    OPENINGS.iter().any(|opening| last.starts_with(opening))
        || (is_task && (last.contains("/chat_history>") || (aside && last.contains("autocompletion"))))
        || (aside && quotes_a_chat)
}
