//! What an id can name in a repository: a subfolder, a GGUF file, or an artifact of a release.

use serde_json::json;

use super::*;

fn in_folder(folder: &str, files: Files) -> Files {
    let moved = |(name, content)| (format!("{folder}/{name}"), content);
    files.into_iter().map(moved).collect()
}

#[test]
fn a_checkpoint_is_fetched_with_its_tokenizer_folder_and_no_other() {
    let mut files = checkpoint_files();
    // A file with another's content would share its blob, and not be downloaded.
    let tokenizer = [&files["tokenizer.json"][..], b"\n"].concat();
    files.insert("tokenizer/tokenizer.json".into(), tokenizer);
    let mut wanted: Vec<String> = files.keys().cloned().collect();
    wanted.retain(|name| name != GGUF_FILE);
    for name in ["onnx/config.json", "pytorch_model.bin", "../outside.json"] {
        files.insert(name.into(), "unwanted".into());
    }
    let setup = Setup::new(files);
    setup.assert_opens(&mut setup.inspect("acme/tiny@refs/pr/1"), 0, "");
    assert_eq!(setup.hub.take_downloads(), wanted);
    assert!(Path::new(&setup.cached("refs/refs/pr/1")).is_file());
}

#[test]
fn another_tools_model_is_recognized_on_the_hub_too() {
    for name in ["decider_config.json", "head.safetensors", "helper/shim.py"] {
        let mut files = checkpoint_files();
        files.remove("serve_config.json");
        files.insert(name.into(), "{}".into());
        for id in [ID, "acme/tiny:Q8_0"] {
            let setup = Setup::new(files.clone());
            assert_fails(&mut setup.inspect(id), &[name, "--contract"]);
        }
    }
}

#[test]
fn shards_are_fetched_by_their_index_whatever_their_names() {
    let mut files = checkpoint_files();
    let weights = files.remove("model.safetensors").unwrap();
    files.insert("part one.safetensors".into(), weights);
    let index = |shard: &str| json!({"weight_map": {"any": shard}}).to_string();
    let index_file = "model.safetensors.index.json";
    files.insert(index_file.into(), index("part one.safetensors").into());
    let setup = Setup::new(files);
    setup.assert_opens_checkpoint(&mut setup.inspect(ID), 0);

    setup.hub.commit(index_file, index("absent.safetensors"));
    assert_fails(&mut setup.inspect(ID), &["lacks absent.safetensors"]);
}

#[test]
fn a_subfolder_may_hold_a_checkpoint_or_an_adapter() {
    let mut files = in_folder("small", checkpoint_files());
    files.retain(|name, _| !name.ends_with(".gguf") && !name.ends_with("serve_config.json"));
    // This adapter names its base as `..`.
    let adapter = files_under(&fixture("llama/adapter"));
    files.extend(in_folder("small/adapter", adapter));
    let setup = Setup::new(files);
    let choices = "name one of acme/tiny/small, acme/tiny/small/adapter";
    assert_fails(&mut setup.inspect(ID), &[choices]);
    assert_fails(
        &mut setup.inspect("acme/tiny/large"),
        &["at large", choices],
    );

    let id = "acme/tiny/small/adapter";
    let (report, _) = setup.assert_opens(&mut setup.inspect(id), 0, "small");
    assert_eq!(report["adapter"]["rank"], 2);
    setup.assert_opens(&mut setup.inspect_offline("acme/tiny/small"), 0, "small");
    setup.assert_cache_is_sound();
}

#[test]
fn a_mistyped_path_is_not_sent_to_the_hub() {
    let setup = Setup::new(checkpoint_files());
    setup.home.write("acme/notes.txt", "");
    let mut inspect = setup.inspect("acme/tiny/release");
    inspect.current_dir(setup.home.path(""));
    assert_fails(&mut inspect, &["is not a file or folder here"]);
    assert!(setup.hub.take_requests().is_empty());
}

#[test]
fn a_gguf_file_is_named_by_its_path_or_a_tag_and_the_only_one_needs_neither() {
    let name = "tiny-31B_q4_0-it.gguf";
    let content = checkpoint_files()[GGUF_FILE].clone();
    let setup = Setup::new(Files::from([(name.into(), content)]));
    for id in [ID, "acme/tiny:Q4_0", &format!("{ID}/{name}")] {
        setup.assert_opens(&mut setup.inspect(id), 0, name);
    }
    setup.hub.commit("tiny-F16.gguf", "other weights");
    assert_fails(&mut setup.inspect(ID), &[name, "tiny-F16.gguf"]);
}

#[test]
fn a_split_model_in_a_subfolder_is_fetched_whole() {
    let mut files = in_folder("Q8", files_under(&fixture("gguf/parts")));
    let parts: Vec<String> = files.keys().cloned().collect();
    files.insert(GGUF_FILE.into(), "other weights".into());
    for id in [
        "acme/tiny/Q8",
        "acme/tiny:llama",
        &format!("{ID}/{}", parts[1]),
    ] {
        let setup = Setup::new(files.clone());
        setup.assert_opens(&mut setup.inspect(id), 0, &parts[0]);
        assert_eq!(setup.hub.take_downloads(), parts);
    }

    files.remove(&parts[2]);
    let setup = Setup::new(files);
    assert_fails(&mut setup.inspect("acme/tiny/Q8"), &[&parts[2]]);
    assert!(setup.hub.take_downloads().is_empty());
}

#[test]
fn a_model_in_a_subfolder_gets_the_tower_at_the_top() {
    let scratch = Scratch::new();
    export(&scratch, &fixture("qwen3_5"), "F16", &["--no-self-check"]);
    let mut files = Files::new();
    for (name, content) in files_under(&scratch.path("0")) {
        let folder = if name.starts_with("mmproj") {
            ""
        } else {
            "F16/"
        };
        files.insert(format!("{folder}{name}"), content);
    }
    let setup = Setup::new(files);
    result_of(setup.inspect("acme/tiny:F16").arg("--text-only"), "");
    let mut offline = setup.inspect_offline("acme/tiny:F16");
    assert_fails(&mut offline, &["lacks mmproj", "text only"]);
    let (report, _) = result_of(&mut setup.inspect("acme/tiny:F16"), "");
    assert!(report["image_tokens"].is_number(), "{report}");
}

#[test]
fn a_release_is_opened_as_it_was_uploaded() {
    let scratch = Scratch::new();
    let release = scratch.path("release");
    let model = fixture("qwen3_5");
    let formats = "FP8,safetensors,F16";
    let mut export = fulmen(&[
        "export", "--model", &model, "--to", formats, "--out", &release,
    ]);
    let (manifest, _) = result_of(export.arg("--no-self-check"), "");
    let files = files_under(&release);
    let tower = files
        .keys()
        .find(|name| name.starts_with("mmproj"))
        .unwrap();

    for (index, id) in [ID, "acme/tiny:safetensors", "acme/tiny:f16"]
        .iter()
        .enumerate()
    {
        let artifact = &manifest["artifacts"][index];
        let path = artifact["path"].as_str().unwrap();
        let setup = Setup::new(files.clone());
        let (report, _) = setup.assert_opens(&mut setup.inspect(id), 0, path);
        assert!(report["image_tokens"].is_number(), "{id}");

        let listed = artifact["files"].as_object().unwrap();
        let mut wanted: Vec<&str> = listed.keys().map(String::as_str).collect();
        wanted.extend(["README.md", "manifest.json"]);
        wanted.extend(path.ends_with(".gguf").then_some(tower.as_str()));
        wanted.sort();
        assert_eq!(setup.hub.take_downloads(), wanted);
        setup.assert_opens(&mut setup.inspect_offline(&format!("{ID}/{path}")), 0, path);
    }

    // The default passes over an artifact that was not uploaded, also in a subfolder.
    let path_of = |index: usize| manifest["artifacts"][index]["path"].as_str().unwrap();
    let mut uploaded = files.clone();
    uploaded.retain(|name, _| !Path::new(name).starts_with(path_of(0)));
    let setup = Setup::new(in_folder("v2", uploaded));
    let second = format!("v2/{}", path_of(1));
    setup.assert_opens(&mut setup.inspect("acme/tiny/v2"), 0, &second);
    let cached = setup.in_snapshot(0, "v2");
    // This release lacks its tower, but none of the links into the cache counts as leaving it.
    let verified = finish(
        &mut fulmen(&["verify", &cached, "--no-self-check", "--json"]),
        "",
    );
    let report = String::from_utf8(verified.stdout).unwrap();
    assert!(
        report.contains("\"ok\"") && !report.contains("outside"),
        "{report}"
    );

    let lost = format!("{second}/decision.json");
    let mut incomplete = setup.hub.state().commits[0].clone();
    incomplete.remove(&lost).unwrap();
    setup.hub.state().commits.push(incomplete);
    assert_fails(&mut setup.inspect("acme/tiny/v2"), &[&lost]);
}
