//! Work that is continued only for the same model.

use super::*;

#[test]
fn a_changed_config_makes_a_run_start_over() {
    let scratch = Scratch::new();
    scratch.copy("llama", "model");
    scratch.write("rows.jsonl", learnable_rows(0..2));
    let recipe = "model = \"model\"\n[data]\ntrain = \"rows.jsonl\"\n\
                  [export]\nto = [\"F32\"]\nself_check = false\n";
    let recipe = scratch.write("recipe.toml", recipe);
    let skipped_stages = || {
        let mut command = fulmen(&["run", &recipe, "--out", &scratch.path("run")]);
        result_of(&mut command, "").1.matches("up to date").count()
    };
    assert_eq!(skipped_stages(), 0);
    assert_eq!(skipped_stages(), 2);
    change_rope_theta(&scratch, "model");
    assert_eq!(skipped_stages(), 0);
}

#[test]
fn reads_do_not_resume_or_merge_across_a_changed_config() {
    let scratch = Scratch::new();
    let model = scratch.copy("llama", "model");
    let first_shard = read(&scratch, &model, &["--shard", "1/2"]);
    // A journal with no rows yet. Its rows are lines 1 and 2.
    let lines = [1u64.to_le_bytes(), 2u64.to_le_bytes()].concat();
    let journal = json!({
        "format": "fulmen-read-journal",
        "version": 1,
        "made_from": made_from(&read(&scratch, &model, &[])),
        "attention_mode": "causal",
        "lines_sha256": fulmen_formats::sha256(lines),
    });
    scratch.write("out.partial", format!("{journal}\n"));
    let resuming = |model: &str| {
        let mut command = fulmen(&["read", "--model", model, "--out", &scratch.path("out")]);
        command.args(["--data", &scratch.path("rows.jsonl")]);
        command
    };

    change_rope_theta(&scratch, "model");
    assert_fails(&mut resuming(&model), &["unfinished read of another model"]);
    let second_shard = read(&scratch, &model, &["--shard", "2/2"]);
    let mut merge = fulmen(&["eval", "--reads", &first_shard, &second_shard]);
    assert_fails(&mut merge, &["different weights, configs or tokenizers"]);
    // The first model resumes under any name.
    result_of(&mut resuming(&fixture("llama")), "");
}

#[test]
fn old_files_are_checked_by_their_hashes() {
    let scratch = Scratch::new();
    let command = among_old_files(&scratch);
    let [_, other] = two_models(&scratch);
    let decide = |flags: &str| command(&format!("decide request.json {flags}"));
    let on_other = ["--base", &other];
    assert_fails(decide("--model run/adapter").args(on_other), &[OTHER_BASE]);
    let flags = "--model example/tiny --calibration run/calibration.json";
    assert_fails(&mut decide(flags), &[OTHER_MODEL, "adapter"]);

    for line in [
        "export --model example/tiny --to Q8_0 --no-self-check --out base",
        "export --model run/adapter --to F32 --no-self-check --out tuned",
        "decide request.json --model run/adapter --base base",
        "decide request.json --model tuned --calibration run/calibration.json",
        "decide request.json --model run/release --calibration run/calibration.json",
        "eval --reads run/test-reads-after.jsonl --calibration run/calibration.json",
    ] {
        result_of(&mut command(line), "");
    }
}

#[test]
fn an_old_log_is_continued_after_its_file_gets_new_temperatures() {
    let scratch = Scratch::new();
    let command = among_old_files(&scratch);
    let published = repository("calibration/h2o-lightning-4b.json");
    result_of(&mut applying(&published, &scratch.path("run/release")), "");
    let mut serve = command("serve --model run/release --log-reads log.jsonl");
    let server = Server::spawn(&mut serve);
    let (_, health) = server.send("/health", None);
    assert_eq!(health["temperature_by_type"]["noul"], 0.8);
}
