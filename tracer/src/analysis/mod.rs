use crate::timeline::Timeline;
#[derive(serde::Serialize)]
pub struct Report { pub findings: Vec<u8>, pub looks: Vec<crate::timeline::snapshot::Look> }
pub fn analyze(t: &Timeline, _b: Option<&Timeline>) -> anyhow::Result<Report> { Ok(Report{findings: vec![], looks: t.meta.snapshots.iter().map(|s| s.look.clone()).collect()}) }
pub mod text { pub fn short(_r: &super::Report) -> String { String::new() } pub fn snapshot(_r: &super::Report) -> String { String::new() } }
