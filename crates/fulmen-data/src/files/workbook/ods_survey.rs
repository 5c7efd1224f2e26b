//! Measures an OpenDocument workbook before calamine loads it, and finds its merged cells.
//!
//! The format stores a repeated cell or row once, with a count. calamine expands those, and fills
//! the whole rectangle around a sheet's cells, so one stray cell far away can take gigabytes.

use std::io::{BufReader, Read};

use calamine::Dimensions;
use quick_xml::Reader;
use quick_xml::events::{BytesStart, Event};

use crate::files::error::FileSyntaxError;
use crate::files::limits::{MAX_WORKBOOK_CELLS, check_workbook_bytes};

/// Returns the cells of each sheet in `content.xml` that are merged over several rows. Fails if the
/// workbook would be too large once it is expanded.
pub(super) fn survey(content: impl Read) -> Result<Vec<Vec<Dimensions>>, FileSyntaxError> {
    let mut reader = Reader::from_reader(BufReader::new(content));
    reader.config_mut().expand_empty_elements = true;
    let mut survey = Survey::default();
    let mut buffer = Vec::new();
    loop {
        buffer.clear();
        let position = reader.buffer_position();
        let event = reader.read_event_into(&mut buffer);
        match event.map_err(FileSyntaxError::damaged)? {
            Event::Start(element) => survey.start(&element, position),
            Event::End(element) => survey.end(element.name().as_ref(), position)?,
            Event::Eof => return Ok(survey.merged_regions),
            _ => {}
        }
    }
}

/// Counts are floats, so that no product of them can overflow.
#[derive(Default)]
struct Survey {
    /// The bytes of XML that all filled cells would take without repeats.
    bytes: f64,
    cells_of_earlier_sheets: f64,
    /// The extent of the current sheet's filled cells, from its top left corner.
    height: f64,
    width: f64,
    /// The rows and columns up to and including the current cell with its repeats.
    rows: f64,
    columns: f64,
    row_repeats: f64,
    cell: CellSize,
    merged_regions: Vec<Vec<Dimensions>>,
}

#[derive(Default)]
struct CellSize {
    is_filled: bool,
    repeats: f64,
    /// Where its XML starts.
    position: u64,
    /// The spaces of its text that are stored as a count.
    spaces: f64,
}

impl Survey {
    fn start(&mut self, element: &BytesStart, position: u64) {
        match element.name().as_ref() {
            "table:table" => {
                self.cells_of_earlier_sheets += self.height * self.width;
                self.height = 0.0;
                self.width = 0.0;
                self.rows = 0.0;
                self.merged_regions.push(Vec::new());
            }
            "table:table-row" => {
                self.row_repeats = count(element, "table:number-rows-repeated");
                self.rows += self.row_repeats;
                self.columns = 0.0;
            }
            "table:table-cell" | "table:covered-table-cell" => {
                let mut attributes = element.attributes();
                let is_filled = attributes.with_checks(false).flatten().any(|attribute| {
                    let key: &str = attribute.key.as_ref();
                    key.contains("value") || key == "table:formula"
                });
                self.cell = CellSize {
                    is_filled,
                    repeats: count(element, "table:number-columns-repeated"),
                    position,
                    spaces: 0.0,
                };
                self.note_merged_rows(count(element, "table:number-rows-spanned"));
                self.columns += self.cell.repeats;
            }
            "text:s" => self.cell.spaces += count(element, "text:c"),
            _ => {}
        }
    }

    /// Notes that the cell which starts here spans `row_count` rows.
    fn note_merged_rows(&mut self, row_count: f64) {
        if row_count > 1.0
            && let Some(regions) = self.merged_regions.last_mut()
        {
            let first_row = self.rows - self.row_repeats;
            let column = self.columns as u32;
            regions.push(Dimensions {
                start: (first_row as u32, column),
                end: ((first_row + row_count - 1.0) as u32, column),
            });
        }
    }

    fn end(&mut self, name: &str, position: u64) -> Result<(), FileSyntaxError> {
        if !matches!(name, "table:table-cell" | "table:covered-table-cell") || !self.cell.is_filled
        {
            return Ok(());
        }
        self.height = self.rows;
        self.width = self.width.max(self.columns);
        if self.cells_of_earlier_sheets + self.height * self.width > MAX_WORKBOOK_CELLS as f64 {
            return Err(FileSyntaxError::WorkbookTooManyCells);
        }
        let cell_bytes = (position - self.cell.position) as f64 + self.cell.spaces;
        self.bytes += cell_bytes * self.cell.repeats * self.row_repeats;
        check_workbook_bytes(self.bytes as u64)
    }
}

/// The count in an attribute, which is 1 by default.
fn count(element: &BytesStart, name: &str) -> f64 {
    let attribute = element.try_get_attribute(name).ok().flatten();
    let count = attribute.and_then(|attribute| attribute.value.parse::<u64>().ok());
    count.unwrap_or(1).max(1) as f64
}
