//! A live process and its files.

pub mod binary;
pub mod cgroups;
pub mod code;
pub mod deadline;
pub mod environment;
pub mod exit;
mod exports;
pub mod family;
pub mod files;
mod hierarchy;
pub mod labels;
pub mod maps;
pub mod memory;
pub mod packages;
pub mod process;
pub mod rewrites;
pub mod scan;
pub mod selection;
pub mod sites;
#[cfg(feature = "lab")]
mod spoil;
pub mod symbolize;
pub mod title;
pub mod waiters;
