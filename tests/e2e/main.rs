//! End-to-end tests, one module a topic. They share one binary because linking is slow. Most need root.

mod binaries;
mod capture;
mod commands;
mod containers;
mod nccl;
mod safety;
mod ucc;
mod workloads;
