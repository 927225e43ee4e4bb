//! The macros as users meet them. `tests/ui` holds programs that must compile and run; `fail` holds
//! one mistake a file, beside the error that it must give.
