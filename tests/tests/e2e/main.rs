//! End-to-end tests of the runtime, through its public API.

mod budget;
mod crash;
mod effects;
mod fan_out;
mod gates;
mod golden;
mod model;
mod postgres;
mod remote;
mod replay;
mod runs;
mod stores;
mod support;
