//! Verdicts. A timeline is folded into [`Facts`], which are small, and each kind of finding is a rule over those.
//!
//! The results are data, which `report` puts into words. `docs/verdicts.md` states every threshold.

pub mod facts;
pub mod limits;
pub mod rules;
pub mod situation;
pub mod stacks;

use facts::Facts;
use rules::Verdict;
use situation::Situation;

use crate::timeline::Metadata;

/// All that a report is made from.
pub struct Analysis<'a> {
    pub meta: &'a Metadata,
    pub facts: &'a Facts,
    /// Of a good day.
    pub baseline: Option<&'a Facts>,
    pub situation: Situation<'a>,
    pub verdict: Verdict,
}

impl<'a> Analysis<'a> {
    pub fn new(meta: &'a Metadata, facts: &'a Facts, baseline: Option<&'a Facts>) -> Self {
        let situation = Situation::new(meta, facts);
        let verdict = rules::judge(meta, facts, &situation, baseline);
        Self { meta, facts, baseline, situation, verdict }
    }
}
