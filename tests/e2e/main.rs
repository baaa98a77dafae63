//! End-to-end tests, one module a topic. They share one binary because linking is slow. Most need root.

mod agent;
mod ascend;
mod binaries;
mod capture;
mod commands;
mod containers;
mod cuda;
mod debuggers;
mod dumps;
mod fleet;
mod formats;
mod hccl;
mod history;
mod imports;
mod layout;
mod nccl;
mod network;
mod plugins;
mod privilege;
mod pytorch;
mod releases;
mod safety;
mod toy;
mod ucc;
mod verdicts;
mod workloads;
