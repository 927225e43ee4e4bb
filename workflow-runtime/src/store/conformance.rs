//! Checks that a store keeps its contract.
