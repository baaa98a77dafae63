//! Probes as plain data: what a library wants captured, where that goes in a file, and what comes back.
//!
//! A library describes each function with a [`Spec`]. [`Group::add`] turns that into [`Site`]s, each with a compiled
//! plan. The recording keeps the [`Description`] of a group, and a [`Hit`] for each time that a site fired.

mod description;
mod field;
mod group;
mod plan;

pub use description::{Description, Edge, Hit, SiteDescription, Value};
pub use field::{Field, Key, Place, arg, result};
pub use group::{Cost, Group, Site, Spec};
pub use plan::{Layout, Values};
