//! The slim types that every stage shares. Nothing here knows Kubernetes' wire format or the kernel.

mod annotations;
mod key;
mod net;
mod node;
mod policy;
mod probe;
mod scheduler;
mod service;
mod slice;
mod update;
mod warning;

pub use annotations::*;
pub use key::*;
pub use net::*;
pub use node::*;
pub use policy::*;
pub use probe::*;
pub use scheduler::*;
pub use service::*;
pub use slice::*;
pub use update::*;
pub use warning::*;
