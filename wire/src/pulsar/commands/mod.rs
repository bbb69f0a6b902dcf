//! The bodies of Pulsar's commands, with the fields that Geminga uses.
//!
//! Fields and commands numbered from 1000 are Geminga's own. They go only to a peer that announced them in its
//! [`FeatureFlags`].

mod consuming;
mod discovery;
mod layouts;
mod moving;
mod producing;
mod session;
mod transactions;

pub use consuming::*;
pub use discovery::*;
pub use layouts::*;
pub use moving::*;
pub use producing::*;
pub use session::*;
pub use transactions::*;
