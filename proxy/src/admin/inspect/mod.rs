//! Answers to an operator's questions, as data. They are the same from files, from a cluster and
//! from the running proxy; `control` carries them and `commands` prints them.

pub mod explain;
mod target;
pub mod traffic;
mod view;

pub use target::{Selector, Source, Target};
pub use view::*;
