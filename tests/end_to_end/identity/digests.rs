//! What a model's digests cover, and when they are computed again.

use super::*;

/// Stored files hold these digests, so a change here would part every model from its calibration.
#[test]
fn the_digests_of_a_model_never_change() {
    let scratch = Scratch::new();
    let adapter = identity(&scratch, &fixture("llama/adapter"), &[]);
    assert_eq!(
        adapter,
        [
            "9cb7bdc0ddd7a5076645c83ab1008e7d3e0f713a5e6ca8addff12b29162fa65a",
            "3bc27fa62b67a3a9914c81bdea88d0329ae7766d2286f5f9f1d41f2d501e45d8",
            "e1f34d22fed0d70b0223e1a8d670aa9c755b18b071c35725ad889e6a5729d171"
        ]
    );
    let gguf = fixture("compatibility/0.1.0/run/release/tiny-Q8_0.gguf");
    assert_eq!(
        identity(&scratch, &gguf, &[])[0],
        "5bce02c27c9141cce534a34e840b01cdb4ccf6a06459dcfb9046cd9910a8d2ae"
    );
}

#[test]
fn the_identity_covers_what_decides_the_logits() {
    let scratch = Scratch::new();
    let original = identity(&scratch, &fixture("llama"), &[]);
    let [tensors, config, tokenizer] =
        ["tensors", "config", "tokenizer"].map(|name| scratch.copy("llama", name));
    change_a_weight(&tensors);
    change_rope_theta(&scratch, "config");
    scratch.edit("tokenizer/tokenizer.json", |file| {
        file["normalizer"] = json!({"type": "NFKC"});
    });
    for model in [tensors, config, tokenizer] {
        assert_ne!(identity(&scratch, &model, &[])[0], original[0], "{model}");
    }

    let flags = ["--contract", "h2o-lightning-4b"];
    let with_contract = identity(&scratch, &fixture("llama"), &flags);
    assert_eq!(with_contract[0], original[0]);
    assert_ne!(with_contract[2], original[2]);

    let adapter = scratch.copy("llama/adapter", "adapter");
    let flags = ["--base", &fixture("llama")];
    let with_adapter = identity(&scratch, &adapter, &flags);
    scratch.edit("adapter/adapter_config.json", |config| {
        config["lora_alpha"] = json!(99);
    });
    assert_ne!(identity(&scratch, &adapter, &flags)[1], with_adapter[1]);
}

#[test]
fn the_identity_leaves_out_names_temperatures_and_layout() {
    let scratch = Scratch::new();
    let model = scratch.copy("llama", "renamed");
    scratch.edit("renamed/config.json", |config| {
        config["_name_or_path"] = json!("acme/tiny");
        config.as_object_mut().unwrap().sort_keys();
    });
    let single_file = format!("{model}/model.safetensors");
    let tensors = weights_of(&single_file);
    let (first, second) = tensors.split_at(5);
    let mut weight_map = json!({});
    for (file, shard) in [("z.safetensors", first), ("y.safetensors", second)] {
        write_weights(&format!("{model}/{file}"), shard);
        for (name, _) in shard {
            weight_map[name] = json!(file);
        }
    }
    fs::remove_file(single_file).unwrap();
    let index = json!({"weight_map": weight_map}).to_string();
    scratch.write("renamed/model.safetensors.index.json", index);

    let calibration = calibration_of(&scratch, &fixture("llama"), 2.0);
    result_of(&mut applying(&calibration, &model), "");
    scratch.edit("renamed/decision.json", |decision| {
        decision["contract"]["name"] = json!("mine");
    });
    assert_eq!(
        identity(&scratch, &model, &[]),
        identity(&scratch, &fixture("llama"), &[])
    );
}

#[test]
#[cfg(unix)]
fn a_large_file_is_hashed_once_and_again_after_any_change() {
    let scratch = Scratch::new();
    let model = scratch.copy("llama", "model");
    edit_weights(&model, |tensors| {
        let unused = StoredTensor::new(Encoding::F32, vec![1 << 20], vec![0; 4 << 20].into());
        tensors.push(("mtp.fc.weight".into(), unused));
    });
    // The digest of a file that has only just changed is not cached.
    std::thread::sleep(Duration::from_millis(2100));
    let original = identity(&scratch, &model, &[]);

    // A forged entry shows that the digest now comes from the cache.
    for entry in fs::read_dir(format!("{}/cache/digests", home())).unwrap() {
        let path = entry.unwrap().path();
        let text = fs::read_to_string(&path).unwrap();
        fs::write(path, text.replace("mtp.fc", "forged")).unwrap();
    }
    let forged = identity(&scratch, &model, &[]);
    assert_ne!(forged, original);

    // Writing the same bytes in place keeps the inode and the size, and the time is set back.
    let file = format!("{model}/model.safetensors");
    let modified = fs::metadata(&file).unwrap().modified().unwrap();
    fs::write(&file, fs::read(&file).unwrap()).unwrap();
    let opened = fs::File::options().write(true).open(&file).unwrap();
    opened.set_modified(modified).unwrap();
    assert_eq!(identity(&scratch, &model, &[]), original);
}
