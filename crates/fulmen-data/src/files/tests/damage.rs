//! Damaged files, and files of formats that are not read.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::files::python::parse_literal;

const NAMES: [&str; 8] = [
    "typed.parquet",
    "typed.feather",
    "saved/data-00000-of-00002.arrow",
    "laid-out.xlsx",
    "plain.ods",
    "dates.xls",
    "columns.json",
    "split.json",
];

#[test]
fn a_file_that_is_cut_off_is_refused() {
    for name in NAMES.into_iter().filter(|&name| name != "columns.json") {
        let bytes = fs::read(fixture(name)).unwrap();
        // No part of an Arrow stream ends at an odd length.
        assert_refused(
            read_bytes("cut", &bytes[..(bytes.len() * 9 / 10) | 1]),
            "cut: ",
        );
    }
    let packed = gzip("text,label\na,x\n");
    assert_refused(read_bytes("a", &packed[..packed.len() - 1]), "cut off");
}

#[test]
fn other_containers_are_named() {
    let mut archive = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    let options = zip::write::SimpleFileOptions::default();
    archive.start_file("rows.csv", options).unwrap();
    let archive = archive.finish().unwrap().into_inner();
    assert_refused(read_bytes("a", archive), "a zip archive, but no");
    assert_refused(read_bytes("a", b"\x28\xB5\x2F\xFD"), "compressed with zstd");
    assert_refused(read_bytes("a", b"\x80\x04\x95"), "pickle");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_damaged_file_gives_rows_or_an_error_that_names_it(
        name in prop::sample::select(&NAMES),
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..4),
    ) {
        let mut bytes = fs::read(fixture(name)).unwrap();
        for (position, byte) in damage {
            *position.get_mut(&mut bytes) = byte;
        }
        if let Err(error) = read_bytes("damaged", bytes) {
            prop_assert!(error.to_string().contains("damaged: "));
        }
    }

    #[test]
    fn a_python_literal_that_is_also_json_has_the_same_value(
        text in r#"[\[{]([\[\]{}",:1.é\\ ]|"a"|"a":){0,6}[\]}]"#
    ) {
        let literal = parse_literal(&text);
        if let Ok(json) = Json::parse(&text) {
            prop_assert_eq!(literal, Some(json));
        }
    }
}
