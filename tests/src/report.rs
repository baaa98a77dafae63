//! Parts of what `tracer analyze --json` prints.

use std::path::Path;

use anyhow::Result;
use serde_json::Value;

use crate::tracer::{json, tracer};

pub fn analyze(input: &Path) -> Result<Value> {
    json(tracer(["analyze"]).arg(input))
}

#[track_caller]
pub fn collective<'a>(report: &'a Value, name: &str) -> &'a Value {
    let rows = &report["collectives"];
    rows.as_array()
        .into_iter()
        .flatten()
        .find(|row| row["name"] == name)
        .unwrap_or_else(|| panic!("no {name}: {rows:#}"))
}

/// Of the table of steps.
pub fn column(report: &Value, key: &str) -> Vec<f64> {
    report["steps"].as_array().into_iter().flatten().filter_map(|step| step[key].as_f64()).collect()
}

/// `tolerance` is a share of the expected value.
#[track_caller]
pub fn assert_near(value: &Value, expected: f64, tolerance: f64) {
    assert!(
        value.as_f64().is_some_and(|value| (value / expected - 1.0).abs() <= tolerance),
        "{value} is not {expected}"
    );
}
