//! Which rows go into which part of a split, and what the parts hold.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use fulmen_data::{DataError, Dataset, Row, RowOptions, Split, SplitOptions};
use fulmen_formats::{FileSet, StagedFolder};
use serde_json::json;

use crate::support::{Scratch, open};

const USUAL_SHARES: &str = "train=80,calibration=10,test=10";

struct Parts {
    /// The files, in the order of the shares.
    paths: Vec<PathBuf>,
    datasets: Vec<Dataset>,
    notices: String,
}

impl Parts {
    /// The number of rows of each part for which `is_counted` holds.
    fn count(&self, is_counted: impl Fn(&Row) -> bool) -> Vec<usize> {
        let count = |part: &Dataset| part.rows.iter().filter(|row| is_counted(row)).count();
        self.datasets.iter().map(count).collect()
    }

    fn count_label(&self, label: &str) -> Vec<usize> {
        self.count(|row| label_of(row, 0) == label)
    }

    fn records(&self) -> Vec<BTreeSet<&str>> {
        let mut records = Vec::new();
        for part in &self.datasets {
            let states = part.rows.iter().map(|row| &row.request.state);
            records.push(states.map(|state| state.as_str().unwrap()).collect());
        }
        records
    }
}

fn label_of(row: &Row, question: usize) -> &str {
    &row.request.questions[question].options[row.golds[question].option].key
}

fn options(shares: &str, seed: u64) -> SplitOptions {
    SplitOptions {
        shares: shares
            .split(',')
            .map(|share| share.parse().unwrap())
            .collect(),
        seed,
        by_time: None,
    }
}

fn by_time(shares: &str) -> SplitOptions {
    SplitOptions {
        by_time: Some("created".into()),
        ..options(shares, 0)
    }
}

/// Splits the file at `path` into a new folder beside it, and opens the parts with no options.
fn split(
    path: &Path,
    questions: Option<&Path>,
    options: &SplitOptions,
) -> Result<Parts, DataError> {
    let row_options = RowOptions {
        questions: questions.map(Path::to_path_buf),
        ..Default::default()
    };
    let split = Split::new(path, &row_options, options)?;
    let out = path.with_extension(format!("seed-{}", options.seed));
    let staged = StagedFolder::new(&out, false)?;
    split.write(&staged)?;
    staged.commit(&split.parts[0].file_name(), &FileSet::new())?;

    let names = split.parts.iter().map(|part| part.file_name());
    let paths: Vec<PathBuf> = names.map(|name| out.join(name)).collect();
    let notices: Vec<String> = split.notices.iter().map(ToString::to_string).collect();
    Ok(Parts {
        datasets: paths.iter().map(|path| open(path, None).unwrap()).collect(),
        paths,
        notices: notices.join("\n"),
    })
}

/// A table in which each label has the given number of rows.
fn table(label_counts: impl IntoIterator<Item = (impl AsRef<str>, usize)>) -> String {
    let mut text = String::from("text,label\n");
    for (label, count) in label_counts {
        let label = label.as_ref();
        for number in 0..count {
            text += &format!("{label} {number},{label}\n");
        }
    }
    text
}

#[test]
fn each_class_is_divided_in_the_shares_and_a_rare_one_reaches_each_part() {
    let scratch = Scratch::new();
    let labels = [("usual", 167), ("some", 20), ("few", 10), ("rare", 3)];
    let path = scratch.write("rows.csv", table(labels));
    for seed in 0..10 {
        let parts = split(&path, None, &options(USUAL_SHARES, seed)).unwrap();
        assert_eq!(parts.count(|_| true), [160, 20, 20]);
        assert_eq!(parts.count_label("rare"), [1, 1, 1]);
        // A part gives up one row for its rare one.
        for (label, share) in [("some", 2), ("few", 1)] {
            for &count in &parts.count_label(label)[1..] {
                assert!((1..=share).contains(&count), "{label}: {count}");
            }
        }
        assert!(!parts.notices.contains("has no row"), "{}", parts.notices);
    }
}

#[test]
fn a_long_tail_does_not_fill_a_small_part_and_each_missing_class_is_named() {
    let scratch = Scratch::new();
    let mut labels: Vec<(String, usize)> = (0..100).map(|n| (format!("tail{n}"), 3)).collect();
    labels.extend([("usual".into(), 699), ("once".into(), 1)]);
    let path = scratch.write("rows.csv", table(labels.clone()));
    let parts = split(&path, None, &options(USUAL_SHARES, 0)).unwrap();
    assert_eq!(parts.count(|_| true), [800, 100, 100]);
    assert_eq!(parts.count_label("once"), [1, 0, 0]);
    // A part's share is 70 usual rows, and it trades at most a fifth of its 100.
    assert!(parts.count_label("usual").iter().all(|&count| count >= 49));

    for (index, part) in ["train", "calibration", "test"].into_iter().enumerate() {
        let start = format!("the part {part} has no row");
        let notice = parts.notices.lines().find(|line| line.contains(&start));
        for (label, _) in &labels {
            let is_named = notice.is_some_and(|notice| notice.contains(&format!("{label:?} of")));
            assert_eq!(is_named, parts.count_label(label)[index] == 0, "{label}");
        }
    }
    assert!(!parts.notices.contains("the part train"));
}

#[test]
fn the_rare_classes_of_several_questions_reach_each_part_in_whole_groups() {
    let scratch = Scratch::new();
    let ids = ["a", "b", "c", "d", "e"];
    let mut text = String::new();
    for number in 0..400 {
        // Each question is true in four groups of two rows.
        let group = number / 2;
        let mut row = json!({"state": format!("r{number}"), "group": group});
        for (index, id) in ids.into_iter().enumerate() {
            row["questions"][id] = json!({"type": "noul"});
            row["labels"][id] = json!(group % 50 == index);
        }
        text += &format!("{row}\n");
    }
    let path = scratch.write("rows.jsonl", text);
    for seed in 0..3 {
        let parts = split(&path, None, &options(USUAL_SHARES, seed)).unwrap();
        assert_eq!(parts.count(|_| true), [320, 40, 40]);
        for question in 0..ids.len() {
            assert_eq!(
                parts.count(|row| label_of(row, question) == "true"),
                [4, 2, 2]
            );
        }
    }
}

#[test]
fn copies_in_another_unicode_form_stay_together() {
    let scratch = Scratch::new();
    let mut text = String::from("text,label\n");
    for number in 0..40 {
        for word in ["caf\u{e9}", "Cafe\u{301}", "ｃａｆ\u{e9}"] {
            text += &format!("{word} {number},{}\n", number % 2);
        }
    }
    let path = scratch.write("rows.csv", text);
    let parts = split(&path, None, &options("a=1,b=1", 0)).unwrap();
    for number in 0..40 {
        let end = format!(" {number}");
        let counts = parts.count(|row| row.request.state.as_str().unwrap().ends_with(&end));
        assert!(counts.contains(&3), "{number}: {counts:?}");
    }
}

#[test]
fn a_row_keeps_its_id_even_if_that_came_from_its_line() {
    let scratch = Scratch::new();
    let row =
        |n: usize| json!({"state": n, "questions": {"q": {"type": "noul"}}, "labels": {"q": 1}});
    let one_line = json!((0..10).map(row).collect::<Vec<_>>()).to_string();
    let with_ids: String = (0..10).map(|n| format!("00{n},r{n},{}\n", n % 2)).collect();
    for (name, text) in [
        ("plain.csv", table([("a", 5), ("b", 5)])),
        ("ids.csv", format!("id,text,label\n{with_ids}")),
        ("array.json", one_line),
    ] {
        let path = scratch.write(name, text);
        let ids = |rows: &[Row]| -> BTreeSet<(String, String)> {
            let entry = |row: &Row| (row.id.clone(), row.request.state.to_document());
            rows.iter().map(entry).collect()
        };
        let expected = ids(&open(&path, None).unwrap().rows);
        let distinct: BTreeSet<&String> = expected.iter().map(|(id, _)| id).collect();
        assert_eq!(distinct.len(), 10, "{name}");
        let parts = split(&path, None, &options("a=1,b=1", 0)).unwrap();
        let found = parts.datasets.iter().flat_map(|part| ids(&part.rows));
        assert_eq!(found.collect::<BTreeSet<_>>(), expected, "{name}");
    }
}

#[test]
fn large_parts_name_one_file_of_their_questions() {
    let scratch = Scratch::new();
    // 200 copies of this question would take 20 MB.
    let criteria = json!({"a": "x".repeat(100_000), "b": null, "c": null});
    let questions = json!({"label": {"criteria": criteria}}).to_string();
    let questions = scratch.write("questions.json", questions);
    let path = scratch.write("rows.csv", table([("a", 100), ("b", 99), ("c", 1)]));
    let asked = open(&path, Some(&questions))
        .unwrap()
        .rows
        .remove(0)
        .request;

    let parts = split(&path, Some(&questions), &options(USUAL_SHARES, 0)).unwrap();
    assert_eq!(parts.count_label("c"), [1, 0, 0]);
    assert_eq!(
        parts.count(|row| row.request.questions == asked.questions),
        [160, 20, 20]
    );
    assert!(parts.paths[0].metadata().unwrap().len() < 30_000);

    // A part can be split again, and its hash covers the questions.
    let again = split(&parts.paths[2], None, &options("a=1,b=1", 0)).unwrap();
    assert_eq!(
        again.count(|row| row.request.questions == asked.questions),
        [10, 10]
    );
    let text = std::fs::read_to_string(&parts.paths[2]).unwrap();
    let row: serde_json::Value = serde_json::from_str(text.lines().next().unwrap()).unwrap();
    let name = row["questions"].as_str().unwrap();
    let file = parts.paths[2].with_file_name(name);
    let edited = std::fs::read_to_string(&file).unwrap().replace("xx", "y");
    std::fs::write(file, edited).unwrap();
    let reopened = open(&parts.paths[2], None).unwrap();
    assert_ne!(reopened.sha256, parts.datasets[2].sha256);

    let error = open(&scratch.write("moved.jsonl", text), None).unwrap_err();
    assert!(error.to_string().contains(name), "{error}");
}

/// A table whose rows have these records and times.
fn timed_table(rows: &[(&str, &str)]) -> String {
    let mut text = String::from("text,label,Created\n");
    for (number, (record, time)) in rows.iter().enumerate() {
        text += &format!("{record},{},{time}\n", number % 2);
    }
    text
}

#[test]
fn the_test_part_gets_the_newest_rows_with_their_older_copies() {
    let scratch = Scratch::new();
    let rows = [
        ("d", "10"),
        ("copied", "1"),
        ("a", "2"),
        ("c", "9"),
        ("copied", "100"),
        ("b", "3"),
    ];
    let path = scratch.write("rows.csv", timed_table(&rows));
    let parts = split(&path, None, &by_time("test=1,train=1,calibration=1")).unwrap();
    let expected = [vec!["copied"], vec!["a", "b"], vec!["c", "d"]];
    assert_eq!(parts.records(), expected.map(BTreeSet::from_iter));
    assert!(parts.notices.contains("1 older rows"), "{}", parts.notices);
}

#[test]
fn times_are_read_in_their_usual_spellings() {
    let half_past_nine = ["2025-03-14 09:29:59.9", "2025-03-14 09:30:00.1"];
    for (time, [before, after]) in [
        ("2025-03", ["2025-02-28 23:59", "2025-03-01 00:01"]),
        ("2025/3/14", ["2025-03-13 23:59", "2025-03-14 00:01"]),
        ("2025-03-14 09:30", half_past_nine),
        ("2025-03-14T09:30:00Z", half_past_nine),
        ("2025-03-14 09:30:00 UTC", half_past_nine),
        ("2025-03-14 10:30:00+01:00", half_past_nine),
        ("2025-03-14 04:30 -0500", half_past_nine),
        ("45730.25", ["45730", "45731.0"]),
    ] {
        let scratch = Scratch::new();
        let rows = [("c", after), ("b", time), ("a", before)];
        let path = scratch.write("rows.csv", timed_table(&rows));
        let parts = split(&path, None, &by_time("a=1,b=1,c=1")).unwrap();
        let expected = [["a"], ["b"], ["c"]].map(BTreeSet::from);
        assert_eq!(parts.records(), expected, "{time}");
    }
}

#[test]
fn a_time_that_could_be_misread_is_refused() {
    for (time, cause) in [
        ("03/04/2025", "line 3: its time"),
        ("03-04-25", "with the year first"),
        ("03.2025", "with the year first"),
        ("", "is empty"),
        ("20250314", "both dates and numbers"),
    ] {
        let scratch = Scratch::new();
        let rows = [("a", "2025-03-14"), ("b", time)];
        let path = scratch.write("rows.csv", timed_table(&rows));
        let error = split(&path, None, &by_time("a=1,b=1")).err().unwrap();
        assert!(error.to_string().contains(cause), "{error}");
    }
}
