//! The `workflow` program: every command, on the runs of any program.

workflow_cli::main!();
