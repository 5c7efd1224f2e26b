//! Gives a cell that is merged over several rows to each of them. A workbook stores its value only
//! in the first, and the others would lose their label or their group.

use std::collections::HashMap;

use calamine::Dimensions;
use fulmen_decision::json::Json;

use super::SheetRow;

/// Follows a sheet's rows from the top.
pub(super) struct MergedCells {
    /// The number of each merged cell's last row, by the number of its first row and its position.
    last_rows: HashMap<(usize, usize), usize>,
    /// The latest merged cell at each position.
    latest: HashMap<usize, MergedCell>,
}

struct MergedCell {
    last_row: usize,
    value: Json,
}

impl MergedCells {
    /// `regions` count their rows and columns from 0.
    pub fn new(regions: &[Dimensions]) -> Self {
        let mut last_rows = HashMap::new();
        for region in regions {
            let (first_row, position) = region.start;
            let (last_row, _) = region.end;
            let start = (first_row as usize + 1, position as usize);
            last_rows.insert(start, last_row as usize + 1);
        }
        Self {
            last_rows,
            latest: HashMap::new(),
        }
    }

    /// Notes the merged cells that start in `row`.
    pub fn enter(&mut self, row: &SheetRow) {
        for (position, value) in &row.cells {
            if let Some(&last_row) = self.last_rows.get(&(row.number, *position)) {
                let value = value.clone();
                self.latest
                    .insert(*position, MergedCell { last_row, value });
            }
        }
    }

    /// The cell that a spreadsheet shows at `position` of the row that was entered last.
    pub fn cell_at<'a>(&'a self, row: &'a SheetRow, position: usize) -> &'a Json {
        match self.latest.get(&position) {
            Some(cell) if row.number <= cell.last_row => &cell.value,
            _ => row.cell_at(position),
        }
    }
}
