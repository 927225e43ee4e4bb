//! Where a real service would call its mail server and its payment provider.

use serde_json::Value;
use std::{fs::OpenOptions, io::Write, path::PathBuf};
use workflow_runtime::{Error, Result};

/// A file with one line of JSON for each mail and refund. Like a mail server, it cannot tell a
/// repeat from a new message.
#[derive(Clone, Debug)]
pub struct Outbox(pub PathBuf);

impl Outbox {
    pub(super) async fn send(&self, message: &Value) -> Result<()> {
        let (path, line) = (self.0.clone(), format!("{message}\n"));
        let send = move || {
            // Nothing has gone out if this fails, so a resume may try again. After a later error
            // nobody knows, and the run asks a person.
            let file = OpenOptions::new().create(true).append(true).open(&path);
            let mut file =
                file.map_err(|error| Error::from(error).context(path.display()).not_performed())?;
            file.write_all(line.as_bytes())?;
            Ok(file.sync_data()?)
        };
        tokio::task::spawn_blocking(send).await?
    }
}
