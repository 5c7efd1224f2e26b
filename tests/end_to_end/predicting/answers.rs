//! What `predict` answers, and what its files hold.

use super::*;

#[test]
fn every_row_gets_the_servers_answers_under_the_same_flags() {
    let scratch = Scratch::new();
    let model = fixture("qwen3_5");
    // One row has a label that no option has, and a record that must be shortened.
    let long = json!({
        "state": "The parcel is late again. ".repeat(300),
        "questions": questions(),
        "labels": {"team": "none of them"},
    });
    let data = scratch.write("rows.jsonl", format!("{}{long}\n", request_lines(9)));
    let out = scratch.path("answers.jsonl");
    let flags = "--context 1000 --selector bm25 --orders 2 --temperature 0.5 --noul-floor 0.801";
    succeed(predict(&model, &data, &out).args(flags.split(' ')));

    let server = Server::spawn(fulmen(&["serve", "--model", &model]).args(flags.split(' ')));
    let predictions = read_lines(&out);
    assert_eq!(predictions.len(), 10);
    for (prediction, request) in predictions.iter().zip(read_lines(&data)) {
        assert_same_answers(&prediction["answers"], &server.ask(&request));
    }
    assert_eq!(predictions[0]["answers"]["team"]["orders"], 2);
    assert_eq!(predictions[8]["id"], "r8");
    assert_eq!(predictions[9]["id"], "line-10");
}

#[test]
fn a_table_has_every_probability_and_a_margin_and_no_formula() {
    let scratch = Scratch::new();
    let data = scratch.write(
        "rows.csv",
        "id,text\n007,Late.\n\"=1+\"\"1\"\"\",Very late.\n",
    );
    let file = scratch.write("questions.json", questions().to_string());
    let [lines, table] = ["answers.jsonl", "answers.csv"].map(|name| {
        let out = scratch.path(name);
        succeed(predict(&fixture("llama"), &data, &out).args(["--questions", &file]));
        out
    });
    assert_mentions(&fs::read_to_string(&table).unwrap(), "\n2,\"007\",");
    let rows = read_csv(&table);
    assert_eq!(rows[1]["id"], "'=1+\"1\"");

    for (row, prediction) in rows.iter().zip(read_lines(&lines)) {
        let mut least_margin = f64::MAX;
        for (id, options) in [
            ("team", &["shipping", "billing"][..]),
            ("angry", &["true", "false"]),
            ("urgency", &["low", "medium", "high"]),
        ] {
            let cell = |option: &str| number_in(&row[format!("{id}:{option}")]);
            let mut cells: Vec<f64> = options.iter().copied().map(cell).collect();
            assert_eq!(cells, shares(&prediction["answers"][id]));
            cells.sort_by(|left, right| right.total_cmp(left));
            assert_eq!(cell(row[id].as_str().unwrap()), cells[0]);
            let margin = number_in(&row[format!("{id}.margin")]);
            assert_close(&[margin], &[cells[0] - cells[1]], 1e-12, id);
            least_margin = least_margin.min(margin);
        }
        assert_eq!(number_in(&row["margin"]), least_margin);
        assert_eq!(prediction["margin"], least_margin);
    }
}

#[test]
fn a_parquet_file_reads_back_with_its_ids_and_probabilities() {
    let scratch = Scratch::new();
    let data = scratch.write("rows.jsonl", request_lines(2));
    let [lines, table] = ["answers.jsonl", "answers.parquet"].map(|name| scratch.path(name));
    for out in [&lines, &table] {
        succeed(&mut predict(&fixture("llama"), &data, out));
    }
    // The columns `team:OPTION` are a soft label, as in any table.
    let file = json!({"state": "id", "questions": {"team": questions()["team"]}});
    let options = fulmen_data::RowOptions {
        questions: Some(scratch.write("questions.json", file.to_string()).into()),
        ..Default::default()
    };
    let rows = fulmen_data::Dataset::open(table.as_ref(), &options)
        .unwrap()
        .rows;
    assert_eq!(rows.len(), 2);
    for (row, prediction) in rows.iter().zip(read_lines(&lines)) {
        assert_eq!(prediction["id"], row.id);
        let expected = shares(&prediction["answers"]["team"]);
        assert_close(&row.golds[0].distribution(2), &expected, 1e-12, &row.id);
    }
}

#[test]
fn a_table_may_have_no_column_but_its_text() {
    let scratch = Scratch::new();
    let texts = ["Late, again.", "Two\nlines"];
    let table = scratch.write("rows.csv", "text\nLate, again.\n\"Two\nlines\"\n");
    let requests = texts.map(|text| format!("{}\n", json!({"state": text})));
    let requests = scratch.write("rows.jsonl", requests.concat());
    let file = scratch.write("questions.json", questions().to_string());
    let [from_table, from_requests] = [table, requests].map(|data| {
        let out = scratch.path("answers.jsonl");
        succeed(predict(&fixture("llama"), &data, &out).args(["--questions", &file]));
        let lines = read_lines(&out).into_iter();
        lines
            .map(|mut line| line["answers"].take())
            .collect::<Vec<_>>()
    });
    assert_eq!(from_table.len(), 2);
    assert_eq!(from_table, from_requests);
}

#[test]
fn a_bad_line_is_named_before_any_work_or_else_skipped() {
    let scratch = Scratch::new();
    let out = scratch.path("answers.jsonl");
    // Only the model's contract finds the second fault.
    let criteria: Value = (0..1000)
        .map(|key| (key.to_string(), Value::Null))
        .collect();
    let too_many_options = json!({"state": "x", "questions": {"q": {"criteria": criteria}}});
    for bad_line in [
        "{\"questions\": {}}".to_owned(),
        too_many_options.to_string(),
    ] {
        let good_line = request_lines(1);
        let data = scratch.write("rows.jsonl", format!("{good_line}{bad_line}\n{good_line}"));
        let mut command = predict(&fixture("llama"), &data, &out);
        assert_fails(&mut command, &["rows.jsonl, line 2: ", "--skip-bad"]);
        assert_eq!(names_in(&scratch.path("")), ["rows.jsonl"]);

        let (_, notices) = result_of(command.arg("--skip-bad"), "");
        assert_mentions(&notices, "rows.jsonl, line 2: ");
        let predictions = read_lines(&out);
        let lines: Vec<&Value> = predictions
            .iter()
            .map(|line| &line["fulmen_line"])
            .collect();
        assert_eq!(lines, [1, 3]);
        fs::remove_file(&out).unwrap();
    }
}

#[test]
fn only_an_earlier_file_of_answers_is_replaced() {
    let scratch = Scratch::new();
    let model = fixture("llama");
    let data = scratch.write("rows.jsonl", request_lines(1));
    for name in ["plain.csv", "plain.parquet"] {
        let content = fs::read(fixture(&format!("tables/{name}"))).unwrap();
        let out = scratch.write(name, &content);
        assert_fails(&mut predict(&model, &data, &out), &["is not replaced"]);
        assert_eq!(fs::read(&out).unwrap(), content);
        fs::remove_file(&out).unwrap();
        succeed(&mut predict(&model, &data, &out));
        succeed(&mut predict(&model, &data, &out));
    }
    let workbook = scratch.path("answers.xlsx");
    assert_fails(
        &mut predict(&model, &data, &workbook),
        &[".jsonl, .csv or .parquet"],
    );
}

#[test]
fn a_model_without_recorded_questions_needs_them_named() {
    let scratch = Scratch::new();
    let data = scratch.write("rows.csv", "id,text\n1,Late.\n");
    let mut command = predict(&fixture("llama"), &data, &scratch.path("answers.csv"));
    assert_fails(&mut command, &["records no questions", "--questions"]);
}

#[test]
fn the_losses_in_the_table_of_eval_average_to_its_nll() {
    let scratch = Scratch::new();
    let table = scratch.path("answers.csv");
    let scores = run(&["eval", "--reads", &fixture("reads.jsonl"), "--csv", &table]);
    let rows = read_csv(&table);
    let total: f64 = rows.iter().map(|row| number_in(&row["loss"])).sum();
    let nll = scores["overall"]["nll"].as_f64().unwrap();
    assert_close(&[total / rows.len() as f64], &[nll], 1e-6, "the mean loss");
}
