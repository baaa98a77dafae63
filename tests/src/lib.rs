//! What the tests, the benchmarks and the demo share: their dependencies, workloads and ways to drive `tracer`.

pub mod assets;
pub mod command;
