//! Aligned columns.

use console::{Alignment, Style, Term, measure_text_width, pad_str, style};

use super::text::{self, COLUMNS};

const GAP: &str = "  ";
const REMARK_INDENT: &str = "    ";
/// The least width of the last column. That wraps, but not into a sliver, and never inside a UUID.
const LAST_COLUMN_MIN: usize = 20;

/// A table of `N` columns.
pub struct Table<const N: usize> {
    alignments: [Alignment; N],
    rows: Vec<Row<N>>,
}

enum Row<const N: usize> {
    Cells([String; N]),
    /// Runs across the columns, and has no say in their widths.
    Note(String),
}

impl<const N: usize> Table<N> {
    /// An empty table. A heading that starts with `>` aligns its column to the right.
    pub fn new(headings: [&str; N]) -> Self {
        Self {
            alignments: headings.map(|name| if name.starts_with('>') { Alignment::Right } else { Alignment::Left }),
            rows: vec![Row::Cells(headings.map(|name| style(name.trim_start_matches('>')).dim().to_string()))],
        }
    }

    pub fn row(&mut self, cells: [String; N]) {
        self.rows.push(Row::Cells(cells));
    }

    pub fn note(&mut self, note: String) {
        self.rows.push(Row::Note(note));
    }

    /// Adds an indented note on the row above.
    pub fn remark(&mut self, remark: &str, style: &Style) {
        let remark = text::hang(&text::lines(remark), REMARK_INDENT.len(), &Term::stdout());
        self.note(format!("{REMARK_INDENT}{}", style.apply_to(remark)));
    }

    pub fn render(&self) -> String {
        let mut widths = [0; N];
        for row in &self.rows {
            if let Row::Cells(cells) = row {
                widths.iter_mut().zip(cells).for_each(|(width, cell)| *width = measure_text_width(cell).max(*width));
            }
        }
        let rows = self.rows.iter().map(|row| match row {
            Row::Cells(cells) => self.render_cells(cells, &widths),
            Row::Note(note) => note.clone(),
        });
        rows.map(|row| format!("{}\n", row.trim_end())).collect()
    }

    fn render_cells(&self, cells: &[String; N], widths: &[usize; N]) -> String {
        let Some((last, leading)) = cells.split_last() else { return String::new() };
        let padded = leading.iter().zip(widths).zip(self.alignments);
        let start: String = padded
            .map(|((cell, width), alignment)| format!("{}{GAP}", pad_str(cell, *width, alignment, None)))
            .collect();
        let indent = measure_text_width(&start);
        let rest = text::wrap(last, COLUMNS.saturating_sub(indent).max(LAST_COLUMN_MIN));
        start + &rest.join(&format!("\n{:indent$}", ""))
    }
}
