//! Any program as an agent: the goal on its standard input, the answer on its standard output.

use super::call::Call;
use tokio::sync::Notify;
use workflow_runtime::{Permissions, Reply, Request, Result, Usage};

const ANSWER_BYTES: usize = 64 << 20;

pub(super) fn prepare(request: &mut Request) {
    // A command has no conversation to go on with, so a repair runs it again.
    if request.agent.permissions == Permissions::Write {
        request.agent.max_repairs.get_or_insert(0);
    }
}

pub(super) async fn run(call: &Call<'_>) -> Result<Reply> {
    let (coder, request) = (call.coder, call.request);
    call.reserve().await?;
    let mut job = call.job(coder.name, &call.message(true)?).await?;
    job.command.args(&coder.program.args);
    let schema = request
        .schema
        .as_ref()
        .map(|it| call.scratch.write("schema.json", it.to_string().as_bytes()));
    for (name, value) in [
        ("WORKFLOW_PERMISSIONS", Some(if call.may_write() { "write" } else { "read" }.into())),
        ("WORKFLOW_MODEL", coder.model.map(Into::into)),
        ("WORKFLOW_MAX_TURNS", request.agent.max_turns.map(|turns| turns.to_string().into())),
        ("WORKFLOW_SCHEMA", schema.transpose()?.map(|path| path.into_os_string())),
        ("WORKFLOW_REPAIR", call.is_repair().then(|| "1".into())),
    ] {
        // An inherited value would be that of a workflow which is running this one.
        match value {
            Some(value) => job.command.env(name, value),
            None => job.command.env_remove(name),
        };
    }

    let (mut answer, too_long) = (Vec::new(), Notify::new());
    let (mut decoder, mut line_breaks) = (encoding_rs::UTF_8.new_decoder(), String::new());
    let stop = async {
        tokio::select! { () = call.cancelled() => {}, () = too_long.notified() => {} }
    };
    let read = |bytes: &[u8]| match answer.len() > ANSWER_BYTES {
        true => too_long.notify_one(),
        false => {
            answer.extend(bytes);
            let mut text = String::with_capacity(3 * bytes.len() + 4);
            _ = decoder.decode_to_string(bytes, &mut text, false);
            // The answer lacks its last line breaks, so they wait for what may follow.
            let kept = text.trim_end_matches(['\r', '\n']);
            if !kept.is_empty() {
                call.recorder.text(&(std::mem::take(&mut line_breaks) + kept));
            }
            line_breaks += &text[kept.len()..];
        }
    };
    let ended = job.run(call.ctx, stop, read).await?;
    if answer.len() > ANSWER_BYTES {
        return Err(format!("{} printed over {} MiB", coder.name, ANSWER_BYTES >> 20).into());
    }
    if ended.code != Some(0) {
        return Err(call.failure(ended));
    }
    if coder.quote(request).priced {
        call.ctx.charge(Usage::default(), coder.given_cost(Usage::default()));
    }
    let answer = encoding_rs::UTF_8.decode(&answer).0;
    Ok(Reply::new(call.keys.redact(answer.trim_end_matches(['\r', '\n']).to_owned())))
}
