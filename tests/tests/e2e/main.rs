//! End-to-end tests of the runtime, through its public API.

mod budget;
mod crash;
mod damage;
mod effects;
mod fan_out;
mod faults;
mod gates;
mod golden;
mod inside;
mod layers;
mod ledger;
mod limits;
mod messages;
mod past;
mod postgres;
mod races;
mod remote;
mod replay;
mod runs;
mod shared_budgets;
mod stores;
mod support;
mod waits;
