//! Answers to an operator's questions, as data. They are the same from files, from a cluster and
//! from the running proxy; `socket` carries them and `cli` prints them.

mod data_path;
pub mod explain;
mod target;
pub mod traffic;
mod view;

pub(crate) use data_path::WithPath;
pub use target::{Selector, Source, Target};
pub use view::*;
