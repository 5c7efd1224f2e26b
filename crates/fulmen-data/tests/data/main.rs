//! Tests of `fulmen-data` as a library. They need no model, so they build without Burn.

mod every_format;
mod json_rows;
mod labels;
mod logs;
mod peers;
mod question_files;
mod sharing;
mod splits;
mod support;
mod tables;
