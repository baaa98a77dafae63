//! The table of results, in Markdown.

use std::fmt;

#[derive(Default)]
pub struct Table {
    benchmark: &'static str,
    rows: Vec<Row>,
}

pub struct Row {
    benchmark: &'static str,
    what: String,
    value: f64,
    unit: &'static str,
    /// Its text, and whether it is met.
    target: Option<(String, bool)>,
    note: String,
}

impl Table {
    pub(super) fn begin(&mut self, benchmark: &'static str) {
        self.benchmark = benchmark;
    }

    /// Adds a figure: `table.row("export, peak memory", megabytes, "MB").at_most(256.0)`.
    pub fn row(&mut self, what: impl Into<String>, value: f64, unit: &'static str) -> &mut Row {
        let (benchmark, what) = (self.benchmark, what.into());
        self.rows.push_mut(Row { benchmark, what, value, unit, target: None, note: String::new() })
    }
}

impl Row {
    pub fn at_most(&mut self, limit: f64) -> &mut Self {
        self.target = Some((format!("at most {limit}"), self.value <= limit));
        self
    }

    pub fn at_least(&mut self, limit: f64) -> &mut Self {
        self.target = Some((format!("at least {limit}"), self.value >= limit));
        self
    }

    pub fn note(&mut self, note: impl Into<String>) -> &mut Self {
        self.note = note.into();
        self
    }

    fn cells(&self) -> [String; 6] {
        let (target, verdict) = match &self.target {
            Some((target, is_met)) => (target.as_str(), if *is_met { "met" } else { "MISSED" }),
            None => ("", ""),
        };
        let measured = format!("{} {}", figure(self.value), self.unit);
        [self.benchmark, &self.what, measured.trim_end(), target, verdict, &self.note].map(str::to_owned)
    }
}

/// At least three significant digits, and no decimals on a whole number.
fn figure(value: f64) -> String {
    let decimals = if value.fract() == 0.0 { 0.0 } else { (2.0 - value.abs().log10().floor()).clamp(0.0, 6.0) };
    format!("{value:.*}", decimals as usize)
}

impl fmt::Display for Table {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let header = ["benchmark", "what", "measured", "target", "result", "note"].map(str::to_owned);
        let mut lines: Vec<_> = [header].into_iter().chain(self.rows.iter().map(Row::cells)).collect();
        let widths: [usize; 6] =
            std::array::from_fn(|column| lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0));
        lines.insert(1, widths.map(|width| "-".repeat(width)));
        for line in lines {
            for (cell, width) in line.iter().zip(widths) {
                write!(out, "| {cell:width$} ")?;
            }
            writeln!(out, "|")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_miss_is_reported_with_its_figure() {
        let mut table = Table::default();
        table.begin("calls");
        table.row("against empty", 1.4049, "times").at_most(1.4);
        table.row("rate", 5312.7, "a second").at_least(5000.0).note("one core");
        table.row("never measured", f64::NAN, "").at_most(1.0);
        let expected = "\
            | benchmark | what           | measured      | target        | result | note     |\n\
            | --------- | -------------- | ------------- | ------------- | ------ | -------- |\n\
            | calls     | against empty  | 1.40 times    | at most 1.4   | MISSED |          |\n\
            | calls     | rate           | 5313 a second | at least 5000 | met    | one core |\n\
            | calls     | never measured | NaN           | at most 1     | MISSED |          |\n";
        assert_eq!(table.to_string(), expected);
    }
}
