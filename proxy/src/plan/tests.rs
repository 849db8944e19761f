//! The planner's rules, one test each.
