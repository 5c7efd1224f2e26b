//! The references, importance matrices and releases that are refused.

use super::*;

#[test]
fn a_reference_must_be_the_model_before_its_quantization() {
    let scratch = Scratch::new();
    let [model, other] = two_models(&scratch);
    let gguf = export_quickly(&scratch, &model, "Q8_0,safetensors", &[]);
    let rows = scratch.write("gate.jsonl", learnable_rows(0..2));
    let gating = |model: &str, reference: &str| {
        let flags = ["--data", &rows, "--reference", reference];
        exporting(&scratch, model, "Q8_0", &flags)
    };
    let other_rope = scratch.copy("llama", "rope");
    change_rope_theta(&scratch, "rope");
    for (model, reference, fault) in [
        (
            &model,
            &fixture("qwen3_5"),
            "another architecture or config",
        ),
        (&model, &other_rope, "another architecture or config"),
        (&model, &gguf, "more coarsely quantized"),
        (&gguf, &other, "not among the model's sources"),
    ] {
        assert_fails(&mut gating(model, reference), &[fault, ALLOW]);
    }
    let sibling = format!("{}/safetensors", release_of(&gguf));
    result_of(&mut gating(&gguf, &sibling), "");
    result_of(gating(&gguf, &other).arg(ALLOW), "");

    // This file lists no source, like another tool's.
    let old = fs::read(fixture("compatibility/0.1.0/run/release/tiny-Q8_0.gguf")).unwrap();
    let flags = ["--data", &rows, "--reference", &model];
    let gated = export_quickly(&scratch, &scratch.write("old.gguf", old), "Q8_0", &flags);
    let card = fs::read_to_string(format!("{}/README.md", release_of(&gated))).unwrap();
    assert!(card.contains("The reference is model, whose"), "{card}");
    assert!(!card.contains("source's accuracy"), "{card}");
}

#[test]
fn an_importance_matrix_of_the_gates_rows_is_refused() {
    let scratch = Scratch::new();
    let model = fixture("llama");
    let rows = scratch.write("rows.jsonl", learnable_rows(0..4));
    let gguf = export_quickly(&scratch, &model, "Q4_K_M", &["--data", &rows]);
    let imatrix = format!("{}/imatrix.gguf", release_of(&gguf));
    let mut command = exporting(&scratch, &model, "Q4_K_M", &["--imatrix", &imatrix]);
    assert_fails(command.args(["--data", &rows]), &["on the gate's rows"]);
    let others = scratch.write("others.jsonl", learnable_rows(4..6));
    let flags = ["--imatrix", &imatrix, "--data", &others];
    export_quickly(&scratch, &model, "Q4_K_M", &flags);
}

#[test]
fn a_release_that_lost_its_tower_answers_text_and_is_exported_only_as_text() {
    let scratch = Scratch::new();
    let gguf = export(&scratch, &fixture("qwen3_5"), "Q8_0", &[]);
    let release = release_of(&gguf);
    let tower = "mmproj-qwen3_5-F16.gguf";
    fs::remove_file(format!("{release}/{tower}")).unwrap();
    let (_, notices) = result_of(&mut deciding(&scratch, release, &[]), "");
    assert!(notices.contains("images are refused"), "{notices}");
    let mut command = exporting(&scratch, release, "Q8_0", &[]);
    assert_fails(&mut command, &[tower, "missing", "--text-only"]);
    let (_, notices) = result_of(command.arg("--text-only"), "");
    assert!(!notices.contains(tower), "{notices}");
    assert_eq!(run(&["verify", release, "--partial"])["ok"], true);
}

#[test]
fn a_release_that_lost_a_listed_file_is_refused() {
    let scratch = Scratch::new();
    let gguf = export_quickly(&scratch, &fixture("llama"), "Q8_0,FP8", &["--stock"]);
    let release = Path::new(&gguf).parent().unwrap().to_str().unwrap();
    fs::remove_file(&gguf).unwrap();
    fs::remove_file(format!("{release}/FP8/decision.json")).unwrap();
    let mut command = deciding(&scratch, release, &[]);
    assert_fails(&mut command, &["decision.json", "missing"]);

    // Only the stock copy is left, which has no temperatures.
    fs::remove_dir_all(format!("{release}/FP8")).unwrap();
    assert_fails(&mut command, &["llama-Q8_0.gguf", "missing"]);
}
