//! The compiler errors that users see.
