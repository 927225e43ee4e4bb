//! Text that people keep in files.

use crate::exit::{Failure, Outcome};
use std::{fs::File, io, io::Read, path::Path};

/// Reads UTF-8, or whatever a byte order mark announces: Windows tools often write UTF-16.
pub(crate) fn read(path: &Path, most_mib: u64) -> Outcome<String> {
    let text = File::open(path).and_then(|file| decode(file.metadata()?.len(), file, most_mib));
    text.map_err(|error| Failure::usage(format_args!("cannot read {}: {error}", path.display())))
}

/// JSON as given on the command line: itself, `@FILE`, or `@-` for stdin.
pub(crate) fn json(argument: &str) -> Outcome<String> {
    const MOST_MIB: u64 = 32;
    match argument.strip_prefix('@') {
        Some("-") => decode(0, io::stdin(), MOST_MIB)
            .map_err(|error| Failure::usage(format_args!("cannot read stdin: {error}"))),
        Some(path) => read(Path::new(path), MOST_MIB),
        None => Ok(argument.into()),
    }
}

/// A pipe's `size` is zero, whatever it holds.
fn decode(size: u64, source: impl Read, most_mib: u64) -> io::Result<String> {
    let (mut bytes, most) = (Vec::new(), most_mib << 20);
    if size > most || source.take(most + 1).read_to_end(&mut bytes)? as u64 > most {
        return Err(io::Error::other(format!("it is larger than {most_mib} MiB")));
    }
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) if !text.contains('\0') => Ok(text.into_owned()),
        _ => Err(io::Error::other("it is not UTF-8 text; save it as UTF-8")),
    }
}
