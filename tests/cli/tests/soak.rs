//! A few seconds of the soak.

use crate::support::{Folder, Started};

#[test]
fn faults_stops_and_kills_lose_repeat_and_leak_nothing() {
    let folder = Folder::new();
    let soak = Started::new(&mut folder.program(env!("CARGO_BIN_EXE_soak"), &["6", "1"]));
    soak.wait().exits(0).prints(r#""kills":"#).prints(r#""values":"#);
}
