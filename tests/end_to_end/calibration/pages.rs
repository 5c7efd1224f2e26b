//! Reads what a person would see in an HTML report, or in a command's tables.

use super::*;

/// Runs a command that must succeed, and returns the text that it printed.
#[track_caller]
pub fn printed(command: &mut Command) -> String {
    let output = finish(command, "");
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// The cells of the first printed line whose first cell is `name`.
#[track_caller]
pub fn printed_row<'a>(text: &'a str, name: &str) -> Vec<&'a str> {
    let cells_of = |line: &'a str| -> Vec<&'a str> {
        let cells = line.split("  ").map(str::trim);
        cells.filter(|cell| !cell.is_empty()).collect()
    };
    let mut rows = text.lines().map(cells_of);
    let row = rows.find(|cells| cells.first() == Some(&name));
    row.unwrap_or_else(|| panic!("no row {name:?} in: {text}"))
}

/// The markup of a report, or of a part of it.
pub struct Page(pub String);

impl Page {
    pub fn open(path: &str) -> Self {
        Self(fs::read_to_string(path).unwrap())
    }

    /// Each stretch of markup from the end of the tag that starts with `start` to the next `end`.
    pub fn parts(&self, start: &str, end: &str) -> Vec<Self> {
        let mut parts = Vec::new();
        for rest in self.0.split(start).skip(1) {
            let (_, content) = rest.split_once('>').unwrap();
            parts.push(Self(content.split(end).next().unwrap().to_owned()));
        }
        parts
    }

    #[track_caller]
    pub fn section(&self, id: &str) -> Self {
        let mut found = self.parts(&format!("<section id=\"{id}\""), "</section>");
        found.pop().unwrap_or_else(|| panic!("no section {id}"))
    }

    /// The text without tags, and with single spaces.
    pub fn text(&self) -> String {
        let mut pieces = self.0.split('<');
        let mut text = pieces.next().unwrap().to_owned();
        for piece in pieces {
            text += piece.split_once('>').unwrap().1;
        }
        for (entity, character) in [("&#x2f;", "/"), ("&quot;", "\""), ("&#x27;", "'")] {
            text = text.replace(entity, character);
        }
        Vec::from_iter(text.split_whitespace()).join(" ")
    }

    /// The cells of each table row.
    pub fn rows(&self) -> Vec<Vec<String>> {
        let rows = self.parts("<tr", "</tr>");
        let cells_of = |row: &Self| row.parts("<t", "</t").iter().map(Self::text).collect();
        rows.iter().map(cells_of).collect()
    }

    /// The cells of the first table row whose first cell is `name`.
    #[track_caller]
    pub fn row(&self, name: &str) -> Vec<String> {
        let row = self.rows().into_iter().find(|cells| cells[0] == name);
        row.unwrap_or_else(|| panic!("no row {name:?} in: {}", self.text()))
    }
}
