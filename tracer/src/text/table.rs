//! Rows of text in columns.

use super::one_line;

struct Column {
    width: usize,
    is_numeric: bool,
}

/// A column of numbers is aligned to the right.
pub fn table(header: &[&str], rows: &[Vec<String>]) -> String {
    let mut columns: Vec<_> = header.iter().map(|it| Column { width: it.chars().count(), is_numeric: true }).collect();
    let mut lines = vec![header.iter().map(|&title| title.to_owned()).collect::<Vec<_>>()];
    for row in rows {
        let cells: Vec<_> = row.iter().map(|cell| one_line(cell)).collect();
        for (cell, column) in cells.iter().zip(&mut columns) {
            column.width = column.width.max(cell.chars().count());
            column.is_numeric &= cell.chars().next().is_none_or(|first| first.is_ascii_digit() || first == '-');
        }
        lines.push(cells);
    }
    let lines: Vec<_> = lines.iter().map(|cells| line(cells, &columns)).collect();
    lines.join("\n")
}

fn line(cells: &[String], columns: &[Column]) -> String {
    let mut line = String::new();
    for (cell, &Column { width, is_numeric }) in cells.iter().zip(columns) {
        line += &if is_numeric { format!("  {cell:>width$}") } else { format!("  {cell:width$}") };
    }
    line.trim_end().into()
}
