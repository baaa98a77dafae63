//! What any part of the program needs of the system: files, users and threads.

pub mod ahead;
pub mod heap;
pub mod mapping;
pub mod output;
pub mod parallel;
pub mod task;
pub mod user;
