//! Tells a table from other text, for a file whose name does not say.

use super::Table;
use super::cells::{Separator, usual_separators};
use super::shape::{Shape, is_comment};
use super::units::{Evidence, evidence};
use crate::DecodeOptions;

impl Table {
    /// Whether some text is plainly a table, and not lines of a log: a header, below it a row with a value, and then
    /// mostly lines of the same width.
    pub(crate) fn is_start_of_one(sample: &str) -> bool {
        let mut table = Self::default();
        let mut bytes = sample.as_bytes();
        let limit = DecodeOptions::default().max_item_bytes;
        while let Ok(Some((record, line))) = table.records.next(&mut bytes, limit) {
            match table.head.take(record, line, limit) {
                Ok(None) => {}
                Ok(Some(layout)) => {
                    let separator = layout.heading.separator;
                    let mut below = Vec::new();
                    table.records.separator = Some(separator);
                    while let Ok(Some((record, _))) = table.records.next(&mut bytes, limit) {
                        below.extend(Some(Shape::of(record, separator)).filter(|shape| shape.filled > 0));
                    }
                    return table.head.is_plain(&layout, &below);
                }
                Err(_) => break,
            }
        }
        table.head.declared.is_some() || table.head.header_rows.is_some()
    }

    /// Whether some whole lines may be all that a logger has written so far: comments, names, and the rows under the names.
    pub(crate) fn may_be_header<'a>(lines: impl Iterator<Item = &'a str>) -> bool {
        let mut rows = lines.filter(|line| !is_comment(line) && !line.starts_with('#'));
        let is_names = |line: &str| line.contains([',', ';', '\t']) && !line.contains(", ");
        let is_units = |line: &str| usual_separators().any(|separator| evidence(line, separator) != Evidence::None);
        rows.next().is_none_or(is_names) && rows.all(is_units)
    }

    /// Whether all but a few lines at the top are rows of mostly numbers. The lines at the top are not examined.
    pub(crate) fn is_mostly_numbers(lines: &str) -> bool {
        let rows: Vec<_> = lines.split(['\n', '\r']).filter(|line| !line.trim().is_empty()).collect();
        let is_cut_by = |separator| {
            let columns = rows.last().map_or(0, |last| Shape::of(last, separator).all);
            // A line of a log may well be a date, a time and a word.
            let has_no_words = |shape: Shape| shape.values + shape.nulls == shape.filled;
            let is_row = |shape: Shape| {
                shape.fits(columns) && shape.is_data() && (separator != Separator::Spaces || has_no_words(shape))
            };
            let count = rows.iter().rev().take_while(|row| is_row(Shape::of(row, separator))).count();
            count >= 2 && count >= rows.len() - count
        };
        usual_separators().any(is_cut_by)
    }
}
