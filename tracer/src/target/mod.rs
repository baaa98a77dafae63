//! A live process and its files.

pub mod binary;
pub mod code;
pub mod sites;
