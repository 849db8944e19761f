//! Small tools that know nothing of Services.

mod backoff;
pub(crate) mod collections;
mod timer;

pub(crate) use self::{
    backoff::{Backoff, jittered},
    timer::timer,
};
