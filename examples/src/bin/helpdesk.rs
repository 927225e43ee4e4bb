//! A shop's support desk; see [`workflow_examples::helpdesk`].

use std::{fs, io::ErrorKind::NotFound, process::ExitCode};
use workflow_examples::helpdesk::{helpdesk, refund, support};

fn main() -> std::io::Result<ExitCode> {
    let instructions = match fs::read_to_string("helpdesk.md") {
        Err(error) if error.kind() == NotFound => "Help the customer, in a few words.".into(),
        text => text?,
    };
    let program = workflow_cli::Program::new().workflow(helpdesk::workflow());
    Ok(program.tool(refund::tool()).agent(support(&instructions)).main())
}
