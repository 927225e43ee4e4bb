//! Executors, tools and git worktrees for workflow-runtime.
