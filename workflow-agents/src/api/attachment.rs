//! What an attachment is to a model.

use super::protocol::Part;
use crate::error::invalid;
use std::borrow::Cow;
use workflow_runtime::{Attachment, Request, Result};

pub(super) enum Kind<'a> {
    Text(Cow<'a, str>),
    Image,
    Pdf,
    /// Audio, or video, which may have audio in it.
    Recording,
}

impl<'a> Kind<'a> {
    pub fn of(attachment: &'a Attachment) -> Option<Self> {
        match attachment.media_type.split_once('/').unwrap_or_default() {
            ("image", subtype) if !subtype.starts_with("svg") => Some(Self::Image),
            ("application", "pdf") => Some(Self::Pdf),
            // Content comes first: by its extension, TypeScript is a video format.
            (family, _) => {
                let (text, _, malformed) = encoding_rs::UTF_8.decode(&attachment.bytes);
                let text = (!malformed && !text.contains('\0')).then_some(Self::Text(text));
                text.or(matches!(family, "audio" | "video").then_some(Self::Recording))
            }
        }
    }
}

pub(super) fn part(attachment: &Attachment) -> Part<'_> {
    match Kind::of(attachment) {
        Some(Kind::Text(text)) => {
            Part::Text(format!("<file name={:?}>\n{text}\n</file>", attachment.name).into())
        }
        _ => Part::Media(attachment),
    }
}

/// Those of the goal and of the history.
pub(super) fn all(request: &Request) -> impl Iterator<Item = &Attachment> {
    request.history.iter().flat_map(|message| &message.attachments).chain(&request.attachments)
}

pub(super) fn has_recording(request: &Request) -> bool {
    all(request).any(|it| matches!(Kind::of(it), Some(Kind::Recording)))
}

/// Refuses attachments that no model can read.
pub(crate) fn check_attachments(request: &Request) -> Result<()> {
    match all(request).find(|attachment| Kind::of(attachment).is_none()) {
        None => Ok(()),
        Some(Attachment { name, media_type, .. }) => Err(invalid(format_args!(
            "cannot attach `{name}` ({media_type}): it is not an image, a PDF, audio, video or Unicode text"
        ))),
    }
}
