//! Reads one sheet of an Excel or OpenDocument workbook as a table. A row's number in the sheet
//! serves as its line number.

mod cells;
mod merged;
mod ods_survey;

use std::ops::ControlFlow;

use calamine::{
    Data, Dimensions, Ods, Reader, SheetType, SheetVisible, Sheets, Xls, XlsError, XlsOptions, Xlsx,
};
use fulmen_decision::json::{Json, JsonStyle};
use zip::ZipArchive;

use super::error::FileSyntaxError;
use super::file_bytes::{BytesReader, FileBytes};
use super::limits::{MAX_COLUMNS, MAX_WORKBOOK_CELLS, check_workbook_bytes};
use super::spool::{SpoolWriter, SpooledTable};
use super::table::{Columns, ExpectedHeader, MAX_TITLE_LINES};
use merged::MergedCells;

pub(super) struct Workbook {
    sheets: Sheets<BytesReader>,
    /// The merged cells of each sheet of an `.ods` workbook, which calamine does not give.
    ods_merged_regions: Vec<Vec<Dimensions>>,
}

/// The sheet that was read.
pub(super) struct Sheet {
    pub name: String,
    /// Whether the workbook has other sheets.
    pub has_siblings: bool,
    /// The number of non-empty rows above the header.
    pub title_lines: usize,
    pub table: SpooledTable,
}

/// A row that is not empty.
#[derive(Default)]
struct SheetRow {
    /// The number that a spreadsheet shows beside it.
    number: usize,
    /// The cells that are not empty, after their positions, from left to right.
    cells: Vec<(usize, Json)>,
}

impl SheetRow {
    fn cell_at(&self, position: usize) -> &Json {
        let found = self.cells.binary_search_by_key(&position, |(own, _)| *own);
        found.map_or(&Json::Null, |index| &self.cells[index].1)
    }

    /// The text of every cell, up to the last that is not empty.
    fn texts(&self) -> Vec<String> {
        let mut texts = Vec::new();
        for (position, cell) in &self.cells {
            texts.resize(*position, String::new());
            texts.push(cell.to_text(JsonStyle::Compact));
        }
        texts
    }
}

/// A sheet's header.
struct HeaderRow {
    title_lines: usize,
    number: usize,
    names: Vec<String>,
}

/// Opens an `.xlsx` or `.ods` workbook, both of which are zip archives.
pub(super) fn open_zip(bytes: &FileBytes) -> Result<Workbook, FileSyntaxError> {
    let mut archive = ZipArchive::new(bytes.reader_at(0)).map_err(FileSyntaxError::damaged)?;
    let has = |name: &str| archive.index_for_name(name).is_some();
    let is_ods = has("mimetype");
    let is_xlsx = has("[Content_Types].xml") && !has("xl/workbook.bin");
    if !is_ods && !is_xlsx {
        return Err(FileSyntaxError::ZipArchive);
    }
    // The zip crate unpacks no more than an entry declares.
    let mut unpacked_bytes: u64 = 0;
    for index in 0..archive.len() {
        let entry = archive.by_index_raw(index);
        let size = entry.map_err(FileSyntaxError::damaged)?.size();
        unpacked_bytes = unpacked_bytes.saturating_add(size);
    }
    check_workbook_bytes(unpacked_bytes)?;

    let reader = bytes.reader_at(0);
    if !is_ods {
        let workbook = Xlsx::new(reader).map_err(FileSyntaxError::damaged)?;
        return Ok(Workbook::new(Sheets::Xlsx(workbook)));
    }
    let content = archive.by_name("content.xml");
    let ods_merged_regions = ods_survey::survey(content.map_err(FileSyntaxError::damaged)?)?;
    Ok(Workbook {
        sheets: Sheets::Ods(Ods::new(reader).map_err(FileSyntaxError::damaged)?),
        ods_merged_regions,
    })
}

/// Opens a workbook of Excel 97 to 2003. A newer workbook with a password has the same container.
pub(super) fn open_xls(bytes: &FileBytes) -> Result<Workbook, FileSyntaxError> {
    check_workbook_bytes(bytes.size())?;
    let mut options = XlsOptions::default();
    options.max_cells = MAX_WORKBOOK_CELLS as usize;
    match Xls::new_with_options(bytes.reader_at(0), options) {
        Ok(workbook) => Ok(Workbook::new(Sheets::Xls(workbook))),
        Err(XlsError::CellLimitExceeded { .. }) => Err(FileSyntaxError::WorkbookTooManyCells),
        Err(error) => Err(FileSyntaxError::UnreadableXls(Box::new(error))),
    }
}

impl Workbook {
    fn new(sheets: Sheets<BytesReader>) -> Self {
        Self {
            sheets,
            ods_merged_regions: Vec::new(),
        }
    }

    /// Reads the sheet called `name`, or else the only visible sheet that has a matching header.
    pub fn read_sheet(
        mut self,
        name: Option<&str>,
        expected: &ExpectedHeader,
    ) -> Result<Sheet, FileSyntaxError> {
        let candidates = self.candidates(name)?;
        let mut found = Vec::new();
        for candidate in &candidates {
            if let Some(header) = self.find_header(candidate, expected)? {
                found.push((candidate.clone(), header));
            }
        }
        // Taking the first of several could train on the test rows.
        if found.len() > 1 {
            let sheets = found.into_iter().map(|(name, _)| name).collect();
            return Err(FileSyntaxError::SeveralSheets { sheets });
        }
        let (name, header) = found.pop().ok_or(FileSyntaxError::NoSheetWithHeader {
            expected: expected.columns.clone(),
            sheets: candidates,
        })?;

        let mut table = SpoolWriter::new(Columns::new(&header.names)?)?;
        let mut merged = MergedCells::new(&self.merged_regions(&name)?);
        self.visit_rows(&name, |row| {
            if row.number > header.number {
                merged.enter(&row);
                table.push(row.number, |position| {
                    merged.cell_at(&row, position).to_document()
                })?;
            }
            Ok(ControlFlow::Continue(()))
        })?;
        Ok(Sheet {
            name,
            has_siblings: self.sheets.sheets_metadata().len() > 1,
            title_lines: header.title_lines,
            table: table.finish()?,
        })
    }

    /// The names of the sheets that may hold the rows.
    fn candidates(&self, name: Option<&str>) -> Result<Vec<String>, FileSyntaxError> {
        let sheets = self.sheets.sheets_metadata().iter();
        let sheets = sheets.filter(|sheet| sheet.typ == SheetType::WorkSheet);
        let Some(name) = name else {
            let visible = sheets.filter(|sheet| sheet.visible == SheetVisible::Visible);
            return Ok(visible.map(|sheet| sheet.name.clone()).collect());
        };
        // Spreadsheets ignore the case of a sheet's name.
        let sheets: Vec<String> = sheets.map(|sheet| sheet.name.clone()).collect();
        let is_named = |sheet: &&String| sheet.to_lowercase() == name.to_lowercase();
        match sheets.iter().find(is_named) {
            Some(sheet) => Ok(vec![sheet.clone()]),
            None => Err(FileSyntaxError::UnknownSheet {
                name: name.to_owned(),
                sheets,
            }),
        }
    }

    fn merged_regions(&mut self, sheet: &str) -> Result<Vec<Dimensions>, FileSyntaxError> {
        match &mut self.sheets {
            Sheets::Xlsx(workbook) => workbook
                .merge_cells_by_sheet_name(sheet)
                .map_err(FileSyntaxError::damaged),
            Sheets::Xls(workbook) => workbook
                .merge_cells_by_sheet_name(sheet)
                .map_err(FileSyntaxError::damaged),
            other => {
                let index = other.sheet_names().iter().position(|name| name == sheet);
                let regions = index.and_then(|index| self.ods_merged_regions.get(index));
                Ok(regions.cloned().unwrap_or_default())
            }
        }
    }

    fn find_header(
        &mut self,
        sheet: &str,
        expected: &ExpectedHeader,
    ) -> Result<Option<HeaderRow>, FileSyntaxError> {
        let mut top = Vec::new();
        self.visit_rows(sheet, |row| {
            top.push(row);
            Ok(match top.len() {
                MAX_TITLE_LINES => ControlFlow::Break(()),
                _ => ControlFlow::Continue(()),
            })
        })?;
        let index = expected.find(top.iter().map(SheetRow::texts));
        Ok(index.map(|index| HeaderRow {
            title_lines: index,
            number: top[index].number,
            names: top[index].texts(),
        }))
    }

    /// Calls `visit` with each row that is not empty, until it breaks.
    fn visit_rows(
        &mut self,
        sheet: &str,
        visit: impl FnMut(SheetRow) -> Result<ControlFlow<()>, FileSyntaxError>,
    ) -> Result<(), FileSyntaxError> {
        // Only an `.xlsx` sheet can be streamed. calamine has loaded the others whole.
        if let Sheets::Xlsx(workbook) = &mut self.sheets {
            let reader = workbook.worksheet_cells_reader(sheet);
            let mut reader = reader.map_err(FileSyntaxError::damaged)?;
            let cells = std::iter::from_fn(|| reader.next_cell().transpose()).map(|cell| {
                let cell = cell.map_err(FileSyntaxError::damaged)?;
                let value = Data::from(cell.get_value().clone());
                Ok(PlacedCell::new(cell.get_position(), &value))
            });
            return gather_rows(cells, visit);
        }
        let range = self.sheets.worksheet_range(sheet);
        let range = range.map_err(FileSyntaxError::damaged)?;
        let (top, left) = range.start().unwrap_or_default();
        let cells = range.used_cells().map(|(row, column, value)| {
            let position = (top + row as u32, left + column as u32);
            Ok(PlacedCell::new(position, value))
        });
        gather_rows(cells, visit)
    }
}

struct PlacedCell {
    row_number: usize,
    position: usize,
    value: Json,
}

impl PlacedCell {
    /// calamine counts rows and columns from 0.
    fn new((row, column): (u32, u32), value: &Data) -> Self {
        Self {
            row_number: row as usize + 1,
            position: column as usize,
            value: cells::to_json(value),
        }
    }
}

/// Gathers `cells`, which come in reading order, into rows for `visit`.
fn gather_rows(
    cells: impl Iterator<Item = Result<PlacedCell, FileSyntaxError>>,
    mut visit: impl FnMut(SheetRow) -> Result<ControlFlow<()>, FileSyntaxError>,
) -> Result<(), FileSyntaxError> {
    let mut row = SheetRow::default();
    for cell in cells {
        let cell = cell?;
        if cell.value == Json::Null {
            continue;
        }
        if cell.position >= MAX_COLUMNS {
            return Err(FileSyntaxError::TooManyColumns);
        }
        if let Some((last_position, _)) = row.cells.last() {
            if (cell.row_number, cell.position) <= (row.number, *last_position) {
                return Err(FileSyntaxError::NotUnderstood);
            }
            if cell.row_number > row.number && visit(std::mem::take(&mut row))?.is_break() {
                return Ok(());
            }
        }
        row.number = cell.row_number;
        row.cells.push((cell.position, cell.value));
    }
    if row.cells.is_empty() {
        return Ok(());
    }
    visit(row).map(drop)
}
