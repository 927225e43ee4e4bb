//! Commands that run, resume and steer workflows.
