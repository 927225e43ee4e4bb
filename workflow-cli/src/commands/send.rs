//! `send`: a message for a run.

use super::decide::{say_who_goes_on, value};
use crate::exit::{Exit, Outcome};
use crate::{output, session::Session};

#[derive(clap::Args)]
pub(crate) struct Send {
    /// The run
    #[arg(value_name = "ID")]
    run: String,
    /// The name that the workflow receives it by
    name: String,
    /// The message, a file that holds it, or @- for stdin
    #[arg(value_name = "JSON|@FILE", allow_negative_numbers = true)]
    message: String,
    /// Drop it if the run has been sent one with this name and id
    #[arg(long, value_name = "ID")]
    message_id: Option<String>,
}

impl Send {
    pub async fn execute(self, session: &mut Session) -> Outcome {
        let (message, runner) = (value("the message", &self.message)?, session.reader()?);
        let sending = runner.send(&self.run, &self.name, &message);
        if !self.message_id.iter().fold(sending, |it, id| it.id(id)).await? {
            output::note("The run has been sent that message already.");
            return Ok(Exit::Done);
        }
        output::note("Queued.");
        say_who_goes_on(&runner, &session.hints, &self.run).await
    }
}
