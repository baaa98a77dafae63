//! A live process and its files.

pub mod binary;
pub mod code;
pub mod family;
pub mod files;
pub mod labels;
pub mod maps;
pub mod process;
pub mod scan;
pub mod selection;
pub mod sites;
pub mod symbolize;
