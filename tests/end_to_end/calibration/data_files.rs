//! The flags and recipe keys that say how a file of rows is opened.

use super::*;

#[test]
fn a_sheet_and_an_encoding_are_asked_for_by_their_flags() {
    let scratch = Scratch::new();
    let workbook = fixture("tables/two-sheets.xlsx");
    let table = scratch.write("rows.csv", b"text,label\nCaf\xE9,a\nother,b\n");
    for (data, flag, value, record) in [
        (&workbook, "--sheet", "Test", "Test"),
        (&table, "--encoding", "windows-1252", "Café"),
    ] {
        let out = scratch.path(value);
        let mut command = fulmen(&["split", "--data", data, "--shares", "all=1", "--out", &out]);
        assert_fails(&mut command, &[flag]);
        result_of(command.args([flag, value]), "");
        let rows = fs::read_to_string(format!("{out}/all.jsonl")).unwrap();
        assert_mentions(&rows, &format!("\"state\":\"{record}\""));
    }
}

#[test]
fn a_recipe_names_the_sheet_and_the_encoding() {
    let scratch = Scratch::new();
    scratch.write("rows.csv", b"text,label\nCaf\xE9,a\nTea,b\n");
    let recipe = format!(
        "model = {:?}\n[data]\ntrain = \"rows.csv\"\nvalidation = {:?}\nsheet = \"Test\"\n\
         encoding = \"latin1\"\n",
        fixture("llama"),
        fixture("tables/two-sheets.xlsx"),
    );
    let recipe = scratch.write("recipe.toml", recipe);
    let training = run(&["train", &recipe, "--out", &scratch.path("adapter")]);
    assert_eq!(training["questions"], 2);
}
