//! End-to-end tests, one module a topic. They share one binary because linking is slow. Most need root.

mod workloads;
