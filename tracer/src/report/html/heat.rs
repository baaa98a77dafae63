//! Lateness by rank and time. In a large job neighbours share a row, and the culprits have rows of their own on top.

use super::axis::{MARGIN, Rectangle, WIDTH};
use crate::analysis::Evidence;
use crate::analysis::facts::meetings::HEAT_COLUMNS;
use crate::analysis::job::{Rank, Ranks};
use crate::report::names::named;
use crate::report::tables::callers;
use crate::text::units::show_nanos;

const MAX_ROWS: usize = 32;
const MAX_OWN_ROWS: usize = 4;
const LABEL_HEIGHT: f64 = 14.0;
/// A cell fainter than this cannot be seen.
const MIN_OPACITY: f64 = 0.03;

#[derive(Debug)]
pub struct HeatMap {
    pub rows: Vec<Row>,
    pub height: f64,
    pub darkest: String,
    pub ranks_a_row: usize,
}

#[derive(Debug)]
pub struct Row {
    /// Only some rows have room for one.
    pub label: Option<String>,
    pub is_culprit: bool,
    pub band: Rectangle,
    pub cells: Vec<Cell>,
}

#[derive(Debug)]
pub struct Cell {
    pub place: Rectangle,
    pub opacity: f64,
    pub title: String,
}

impl HeatMap {
    pub fn of(evidence: &Evidence, culprits: &Ranks) -> Option<Self> {
        let Evidence { meta, facts, .. } = evidence;
        if evidence.meetings() == 0 {
            return None;
        }
        let all: Vec<_> = callers(meta, facts).into_iter().map(|id| Rank::of(meta, id)).collect();
        let darkest = facts.meetings.heat.values().flatten().copied().max().unwrap_or(0).max(1_000_000) as f64;
        let ranks_a_row = all.len().div_ceil(MAX_ROWS).max(1);
        let mut map = Self { rows: Vec::new(), height: 0.0, darkest: show_nanos(darkest), ranks_a_row };
        if ranks_a_row > 1 {
            for &culprit in culprits.iter().take(MAX_OWN_ROWS) {
                map.add_row(evidence, &[culprit], 20.0, darkest).is_culprit = true;
            }
            map.height += 6.0;
        }
        let pitch = (280.0 / all.len() as f64).clamp(9.0, 22.0);
        for (number, ranks) in all.chunks(ranks_a_row).enumerate() {
            let row = map.add_row(evidence, ranks, pitch, darkest);
            row.is_culprit = ranks_a_row == 1 && culprits.contains(&ranks[0]);
            if number % (LABEL_HEIGHT / pitch).ceil() as usize != 0 {
                row.label = None;
            }
        }
        Some(map)
    }

    /// Each cell shows the latest of these ranks.
    fn add_row(&mut self, evidence: &Evidence, ranks: &[Rank], pitch: f64, darkest: f64) -> &mut Row {
        let band = Rectangle { x: MARGIN, y: self.height, width: WIDTH - MARGIN, height: pitch - 1.0 };
        let width = band.width / HEAT_COLUMNS as f64;
        let mut cells = Vec::new();
        for column in 0..HEAT_COLUMNS {
            let lateness = |rank: &Rank| evidence.facts.meetings.heat.get(&rank.process).map_or(0, |row| row[column]);
            let Some(latest) = ranks.iter().max_by_key(|rank| lateness(rank)) else { continue };
            let nanos = lateness(latest) as f64;
            if nanos >= MIN_OPACITY * darkest {
                cells.push(Cell {
                    place: Rectangle { x: MARGIN + column as f64 * width, width, ..band },
                    opacity: (nanos / darkest * 100.0).round() / 100.0,
                    title: format!("{}: {} late", named(evidence.meta, &[*latest]), show_nanos(nanos)),
                });
            }
        }
        self.height += pitch;
        self.rows.push_mut(Row { label: Some(named(evidence.meta, ranks)), is_culprit: false, band, cells })
    }
}
