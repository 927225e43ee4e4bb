//! Puts an agent step's transcript together from the places where its parts are stored.

use super::Runner;
use crate::record::text::{Piece, assemble};
use crate::record::{Details, Entry, Worked};
use crate::store::{Store, StoreResult};
use crate::types::{Error, ErrorKind, RunError};
use serde::Deserialize;
use serde_json::{Value, json};

impl Runner {
    /// The request, replies and transcript of the agent step whose
    /// [`Event::StepFinished`](crate::Event::StepFinished) has this cursor. Other steps, and
    /// `no_cache` ones, have none.
    ///
    /// For a step that is running or was killed, give the cursor of its last
    /// [`Event::Turn`](crate::Event::Turn). That has only `reply.transcript`.
    pub async fn transcript(&self, id: &str, cursor: u64) -> Result<Option<Value>, RunError> {
        let transcript = async {
            let row = self.row(id).await?;
            let runs = [vec![row.lease.run], Details::of(&row)?.ancestors].concat();
            self.shared.db.read(move |store| Reader { store, runs }.transcript(cursor)).await
        };
        transcript.await.map_err(Error::into_std)
    }
}

struct Reader<'a> {
    store: &'a dyn Store,
    /// The run, and those that it descends from.
    runs: Vec<u64>,
}

impl Reader<'_> {
    fn transcript(&self, mut cursor: u64) -> StoreResult<Option<Value>> {
        let mut transcript = loop {
            match self.blob(cursor)? {
                // A step that was kept names the execution whose outcome it has.
                Some(Value::Number(original)) if original.as_u64() < Some(cursor) => {
                    cursor = original.as_u64().unwrap_or_default();
                }
                blob => break blob.filter(Value::is_object),
            }
        };
        let entry = self.entry(self.runs[0], cursor)?.and_then(|it| Entry::decode(cursor, &it));
        let (finished, transcript) = match (entry, &mut transcript) {
            (Some(Entry::Turn(_)), _) => {
                let lines = self.lines(&[cursor])?.concat();
                return Ok(Some(json!({ "reply": { "text": "", "transcript": lines } })));
            }
            (Some(Entry::Finished(finished)), Some(transcript)) => (finished, transcript),
            _ => return Ok(transcript),
        };
        if transcript["goal"].is_array() {
            transcript["goal"] = assemble(cursor, |entry| self.goal(entry))?.into();
        }
        if let Ok(answer) = &finished.outcome
            && transcript["schema"].is_null()
            && transcript["reply"]["text"] == ""
        {
            transcript["reply"]["text"] = serde_json::from_str(&answer.json).map_err(damaged)?;
        }
        if let Some(session) = &finished.session {
            let mut lines = self.lines(&session.after)?;
            let mut last = lines.pop().unwrap_or_default();
            let repairs = transcript["repairs"].as_array_mut().into_iter().flatten();
            for (repair, lines) in repairs.filter(|it| it["reply"].is_object()).zip(lines) {
                repair["reply"]["transcript"] = lines.into();
            }
            last.extend(
                transcript["reply"]["transcript"].as_array().into_iter().flatten().cloned(),
            );
            if !transcript["reply"].is_object() {
                transcript["reply"] = json!({ "text": "" });
            }
            transcript["reply"]["transcript"] = last.into();
        }
        Ok(Some(transcript.take()))
    }

    fn lines(&self, after: &[u64]) -> StoreResult<Vec<Vec<Value>>> {
        Ok(Worked::transcripts(Worked::read(self.store, self.runs[0], after)?.0))
    }

    fn goal(&self, entry: u64) -> StoreResult<Vec<Piece>> {
        Ok(match self.blob(entry)?.and_then(|mut blob| blob.get_mut("goal").map(Value::take)) {
            Some(Value::String(whole)) => vec![Piece::Own(whole)],
            Some(pieces) => Deserialize::deserialize(pieces).map_err(damaged)?,
            None => Vec::new(),
        })
    }

    /// A fork copies the record, with its numbers, and leaves the transcripts where they are.
    fn blob(&self, cursor: u64) -> StoreResult<Option<Value>> {
        for &run in &self.runs {
            if let Some(bytes) = self.store.blob(run, &format!("step/{cursor}"))?
                && (run == self.runs[0]
                    || self.entry(run, cursor)? == self.entry(self.runs[0], cursor)?)
            {
                return Ok(Some(serde_json::from_slice(&bytes).map_err(damaged)?));
            }
        }
        Ok(None)
    }

    fn entry(&self, run: u64, number: u64) -> StoreResult<Option<Vec<u8>>> {
        let found = self.store.entries(run, number.saturating_sub(1), 1)?.pop();
        Ok(found.filter(|it| it.0 == number).map(|it| it.1))
    }
}

fn damaged(cause: serde_json::Error) -> RunError {
    RunError::new(ErrorKind::Store, format_args!("the transcript is damaged: {cause}"))
}
