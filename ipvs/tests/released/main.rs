//! Every public item of this crate as it was released in commit 7af6423.
//!
//! The test is that this compiles: it stops compiling when a released item is removed or changed.
//! Never edit the list to make a change pass. Re-export what moved, and leave a deprecated shim
//! for what was deleted.

#![allow(deprecated, dead_code, unused_imports, unused_qualifications)]
#![allow(clippy::type_complexity, clippy::too_many_arguments)]

#[macro_use]
mod macros;

mod items;

use macros::any;
