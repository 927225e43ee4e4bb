//! Keys as they are pressed. The terminal's own echo would land in the middle of a redraw.

#[cfg(unix)]
pub(super) use unix::Keyboard;

#[cfg(unix)]
mod unix {
    use rustix::termios::{self, LocalModes, OptionalActions, SpecialCodeIndex, Termios};
    use std::io::stdin;

    /// Holds the settings to restore.
    pub struct Keyboard(Termios);

    impl Keyboard {
        /// Takes the terminal, if stdin is one and this process is in its foreground. What was typed
        /// before is thrown away: it was no answer to what is asked now.
        pub fn take() -> Option<Self> {
            if termios::tcgetpgrp(stdin()).ok()? != rustix::process::getpgrp() {
                return None;
            }
            let before = termios::tcgetattr(stdin()).ok()?;
            let mut settings = before.clone();
            settings.local_modes -= LocalModes::ICANON | LocalModes::ECHO;
            settings.special_codes[SpecialCodeIndex::VMIN] = 0;
            settings.special_codes[SpecialCodeIndex::VTIME] = 0;
            termios::tcsetattr(stdin(), OptionalActions::Flush, &settings).ok()?;
            Some(Self(before))
        }

        /// What has been typed since the last call, or `None` if the terminal is gone.
        pub fn read(&self) -> Option<Vec<u8>> {
            // After Ctrl-Z and `fg` the shell has put back its own settings, and a read would block.
            let settings = termios::tcgetattr(stdin()).ok()?;
            if settings.local_modes.contains(LocalModes::ICANON) {
                return None;
            }
            let mut bytes = vec![0; 4096];
            let read = rustix::io::read(stdin(), &mut bytes[..]).ok()?;
            bytes.truncate(read);
            Some(bytes)
        }
    }

    impl Drop for Keyboard {
        fn drop(&mut self) {
            let _ = termios::tcsetattr(stdin(), OptionalActions::Flush, &self.0);
        }
    }
}

/// Elsewhere, questions are settled with commands.
#[cfg(not(unix))]
pub(super) enum Keyboard {}

#[cfg(not(unix))]
impl Keyboard {
    pub fn take() -> Option<Self> {
        None
    }

    pub fn read(&self) -> Option<Vec<u8>> {
        match *self {}
    }
}
