//! Sends a request, and cuts its answer into frames for the protocol's reader.

use super::{
    fault::{Cause, Fault},
    protocol::{Reader, Reading},
};
use crate::Protocol;
use parking_lot::Mutex;
use reqwest::{Client, Request, Response};
use sse_core::{SseDecoder, SseEvent};
use std::{num::NonZeroUsize, time::Duration};
use tokio::time::timeout;

/// Far above any output limit. Only a server that ignores the limit gets here.
const ANSWER_BYTES: NonZeroUsize = NonZeroUsize::new(32 << 20).unwrap();
/// A frame of one token may have hundreds of bytes around it. This bounds what a reader keeps of
/// frames that hold no text at all.
const STREAM_BYTES: usize = 1 << 30;
/// How much of a body that is no stream is read.
const ERROR_BYTES: usize = 64 << 10;
/// How long the body may take to end after the last frame. Its connection is then used again.
const LINGER: Duration = Duration::from_millis(250);

pub(super) struct Stream {
    pub client: Client,
    pub protocol: Protocol,
    pub reader: Box<dyn Reader>,
    pub idle_timeout: Duration,
}

impl Stream {
    pub async fn read(mut self, request: Request, reading: &Mutex<Reading>) -> Result<(), Fault> {
        let mut response = timeout(self.idle_timeout, self.client.execute(request)).await??;
        if !response.status().is_success() {
            return Err(self.refusal(response).await);
        }
        let mut frames = match self.protocol {
            Protocol::Ollama => Frames::Lines(Vec::new()),
            _ => Frames::Events(SseDecoder::with_limit(ANSWER_BYTES)),
        };
        let (mut unframed, mut total) = (Vec::new(), 0);
        loop {
            let chunk = timeout(self.idle_timeout, response.chunk()).await??;
            // Some servers leave their last frame open.
            let bytes = chunk.as_deref().unwrap_or(b"\n\n");
            let reading = &mut *reading.lock();
            frames.split(bytes, |frame| {
                if !reading.is_over && !frame.trim().is_empty() {
                    self.reader.read(frame, reading)?;
                    reading.frames += 1;
                }
                Ok(())
            })?;
            total += bytes.len();
            if reading.received > ANSWER_BYTES.get() as u64 || total > STREAM_BYTES {
                return Err(too_large());
            }
            if reading.frames == 0 && total <= ERROR_BYTES {
                unframed.extend_from_slice(bytes);
            }
            if let Some(relay) = &mut reading.relay {
                relay.update(&reading.turn.text);
            }
            if reading.is_over || chunk.is_none() {
                self.reader.finish(reading);
                reading.turn.calls = self.protocol.calls(&reading.turn.items);
                break;
            }
        }
        let _ = timeout(LINGER, response.chunk()).await;
        if unframed.is_empty() {
            return Ok(());
        }
        // OpenRouter may answer 200 with a plain error.
        match serde_json::from_slice::<serde_json::Value>(&unframed) {
            Ok(body) if !body["error"].is_null() => Err(Fault::in_stream(&body)),
            _ => Ok(()),
        }
    }

    async fn refusal(self, mut response: Response) -> Fault {
        let mut body = Vec::new();
        while body.len() < ERROR_BYTES
            && let Ok(Ok(Some(chunk))) = timeout(self.idle_timeout, response.chunk()).await
        {
            body.extend_from_slice(&chunk);
        }
        let body = String::from_utf8_lossy(&body);
        Fault::of_response(response.status().as_u16(), &body, response.headers())
    }
}

enum Frames {
    /// Server-sent events.
    Events(SseDecoder),
    /// A JSON value a line. It holds the unfinished line.
    Lines(Vec<u8>),
}

impl Frames {
    fn split(
        &mut self,
        mut bytes: &[u8],
        mut take: impl FnMut(&str) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        match self {
            Self::Events(decoder) => {
                while let Some(event) = decoder.next(&mut bytes) {
                    if let SseEvent::Message(message) = event.map_err(|_| too_large())? {
                        take(&message.data)?;
                    }
                }
            }
            Self::Lines(line) => {
                for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
                    line.extend_from_slice(piece);
                    if line.len() > ANSWER_BYTES.get() {
                        return Err(too_large());
                    }
                    if line.ends_with(b"\n") {
                        take(&String::from_utf8_lossy(line))?;
                        line.clear();
                    }
                }
            }
        }
        Ok(())
    }
}

fn too_large() -> Fault {
    Fault::new(Cause::Final, format!("the answer is over {} MiB", ANSWER_BYTES.get() >> 20))
}
