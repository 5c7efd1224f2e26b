//! Each fault of the hub, on each kind of request.

use std::thread;
use std::time::{Duration, Instant, SystemTime};

use super::*;

/// A part of the path of each kind of request.
const TARGETS: [&str; 6] = [
    "/revision/",
    "/tree/",
    "/config.json",
    "/serve_config.json",
    "/model.safetensors",
    GGUF_FILE,
];

/// Asserts that a lasting `fault` gives one error and spoils nothing, and that the same command
/// gets the model once the hub has recovered. A fault that `is_retried` then still happens once.
fn check(fault: Fault, is_retried: bool, listing_cause: &str, file_cause: &str) {
    let check_target = |target: &'static str| {
        let setup = Setup::new(checkpoint_files());
        let is_gguf = target == GGUF_FILE;
        let id = if is_gguf { "acme/tiny:Q8_0" } else { ID };
        let is_listing = target.ends_with('/');
        let causes = if is_listing {
            vec![listing_cause]
        } else {
            vec![file_cause, target.trim_start_matches('/')]
        };
        setup.hub.fail(target, fault.clone(), ALWAYS);
        assert_fails(&mut setup.inspect(id), &causes);
        setup.assert_cache_is_sound();
        assert_fails(&mut setup.inspect_offline(id), &["HF_HUB_OFFLINE"]);

        setup.hub.fail(target, fault.clone(), is_retried.into());
        if is_gguf {
            setup.assert_opens(&mut setup.inspect(id), 0, GGUF_FILE);
        } else {
            setup.assert_opens_checkpoint(&mut setup.inspect(id), 0);
        }
        setup.assert_cache_is_sound();
    };
    // The commands mostly sleep between their attempts, so they all run at once.
    thread::scope(|threads| {
        for target in TARGETS {
            let builder = thread::Builder::new().name(format!("{fault:?} on {target}"));
            let spawned = builder.spawn_scoped(threads, move || check_target(target));
            spawned.unwrap();
        }
    });
}

#[test]
fn a_401_or_403_names_the_token() {
    check(status(401, &[]), false, "HF_TOKEN", "HF_TOKEN");
    check(status(403, &[]), false, "403 Forbidden", "accept its terms");
}

#[test]
fn a_404_is_a_missing_repository_or_file() {
    check(
        status(404, &[]),
        false,
        "does not exist",
        "does not have it",
    );
}

#[test]
fn a_429_or_500_is_retried() {
    thread::scope(|threads| {
        threads.spawn(|| check(status(429, &[]), true, "429 Too Many", "429 Too Many"));
        check(status(500, &[]), true, "500 Internal", "500 Internal");
    });
}

#[test]
fn a_cut_body_is_retried() {
    check(Fault::CutAt(9), true, "broke", "goes on from byte 9");
}

#[test]
fn a_body_that_is_not_the_file_is_never_kept() {
    check(Fault::Damaged, false, "not that of a hub", "damaged");
    check(Fault::ProxyPage, false, "not that of a hub", "another size");
}

#[test]
fn a_broken_download_resumes_if_the_hub_serves_ranges() {
    for (ignores_ranges, suffix) in [
        (false, "incomplete"),
        (true, "incomplete"),
        (false, "partial"),
    ] {
        let files = checkpoint_files();
        let content = &files[GGUF_FILE];
        let start = format!("blobs/{}.{suffix}", blob_name(GGUF_FILE, content));
        let setup = Setup::new(files.clone());
        let start = format!("hub/models--acme--tiny/{start}");
        setup.home.write(&start, &content[..1000]);
        setup.hub.state().ignores_ranges = ignores_ranges;
        setup.hub.fail(GGUF_FILE, Fault::CutAt(30_000), 1);
        // The second command finds the file in the cache.
        for _ in 0..2 {
            setup.assert_opens(&mut setup.inspect("acme/tiny:Q8_0"), 0, GGUF_FILE);
        }

        let mut requests = setup.hub.take_requests();
        requests.retain(|request| request.is_for_storage);
        let starts: Vec<usize> = requests.iter().map(|request| request.start).collect();
        // A body that starts over at byte 0 is cut after the same 29,000 bytes.
        let resumed_at = if ignores_ranges { 29_000 } else { 30_000 };
        assert_eq!(starts, [1000, resumed_at]);
        assert_eq!(names_in(&setup.cached("blobs")).len(), 1);
        setup.assert_cache_is_sound();
    }
}

#[test]
fn a_rate_limit_is_waited_out_as_the_hub_asks() {
    let start = Instant::now();
    // A date has whole seconds, so this one is between two and three seconds away.
    let date = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(3));
    let date = format!("retry-after: {date}");
    thread::scope(|threads| {
        for (target, header) in [
            ("/revision/", r#"ratelimit: "api";r=0;t=2"#),
            ("/config.json", "retry-after: 2"),
            ("/model.safetensors", date.as_str()),
        ] {
            threads.spawn(move || {
                let setup = Setup::new(checkpoint_files());
                setup.hub.fail(target, status(429, &[header]), 1);
                setup.assert_opens_checkpoint(&mut setup.inspect(ID), 0);
                assert!(start.elapsed() >= Duration::from_secs(2), "{header}");
            });
        }
    });

    let setup = Setup::new(checkpoint_files());
    let one_day = status(429, &["retry-after: 86400"]);
    setup.hub.fail("/revision/", one_day, ALWAYS);
    assert_fails(&mut setup.inspect(ID), &["try again in 86400 s"]);
}

#[test]
fn the_first_run_after_a_commit_gets_all_of_it_and_downloads_only_the_change() {
    let setup = Setup::new(checkpoint_files());
    setup.assert_opens_checkpoint(&mut setup.inspect(ID), 0);
    let names = [
        "README.md",
        "config.json",
        "serve_config.json",
        "model.safetensors",
    ];
    for (index, name) in (1..).zip(names) {
        let mut content = checkpoint_files()[name].clone();
        match name {
            // This is the lowest bit of the last weight.
            "model.safetensors" => *content.iter_mut().nth_back(3).unwrap() ^= 1,
            _ => content.push(b'\n'),
        }
        setup.hub.commit(name, content);
        setup.hub.take_requests();
        setup.assert_opens_checkpoint(&mut setup.inspect(ID), index);
        assert_eq!(setup.hub.take_downloads(), [name]);
        setup.assert_opens_checkpoint(&mut setup.inspect_offline(ID), index);
    }
    setup.assert_cache_is_sound();
}

#[test]
fn a_commit_during_a_download_is_not_mixed_into_it() {
    let setup = Setup::new(checkpoint_files());
    let mut next = checkpoint_files();
    next.insert("serve_config.json".into(), "{}".into());
    setup.hub.state().racing_commit = Some(next);
    setup.assert_opens_checkpoint(&mut setup.inspect(ID), 0);
}

#[test]
fn an_update_that_is_not_whole_leaves_the_earlier_commit_for_offline_use() {
    let setup = Setup::new(checkpoint_files());
    setup.assert_opens_checkpoint(&mut setup.inspect(ID), 0);
    setup.hub.commit("model.safetensors", "other weights");
    setup.hub.fail("/model.safetensors", Fault::Damaged, ALWAYS);
    assert_fails(&mut setup.inspect(ID), &["damaged"]);
    // A plan fetches the new commit's small files alone.
    let plan = ["plan", "--model", ID, "--device-memory", "8GB"];
    result_of(&mut setup.command(&plan), "");
    setup.assert_opens_checkpoint(&mut setup.inspect_offline(ID), 0);
}

#[test]
fn a_mistyped_repository_is_told_from_a_mistyped_revision() {
    let setup = Setup::new(checkpoint_files());
    assert_fails(&mut setup.inspect("acme/tinny"), &["does not exist"]);
    assert_fails(&mut setup.inspect("acme/tiny@v9"), &["no revision v9"]);
    assert!(setup.home.entries().is_empty());
}

#[test]
fn a_config_is_checked_before_any_weights_are_downloaded() {
    let setup = Setup::new(checkpoint_files());
    setup
        .hub
        .commit("config.json", r#"{"model_type": "mamba"}"#);
    assert_fails(&mut setup.inspect(ID), &["config.json", "mamba"]);
    assert_eq!(setup.hub.take_downloads(), ["config.json"]);
}

#[test]
fn an_unknown_key_stops_the_download_unless_it_is_ignored() {
    let setup = Setup::new(checkpoint_files());
    let mut config = read_json(&fixture("llama/config.json"));
    config["novel_scale"] = 2.into();
    setup.hub.commit("config.json", config.to_string());
    assert_fails(&mut setup.inspect(ID), &["novel_scale", "--ignore-key"]);
    assert_eq!(setup.hub.take_downloads(), ["config.json"]);
    setup.assert_opens_checkpoint(setup.inspect(ID).args(["--ignore-key", "novel_scale"]), 1);
}

#[test]
fn a_gguf_header_is_checked_before_the_rest_is_downloaded() {
    const CHECKED_BYTES: usize = 32 << 20;

    let mut content = checkpoint_files()[GGUF_FILE].clone();
    content.resize(CHECKED_BYTES + 1000, 0);
    let setup = Setup::new(Files::from([(GGUF_FILE.into(), content.clone())]));
    setup.assert_opens(&mut setup.inspect(ID), 0, GGUF_FILE);

    // The first key of the file is its architecture.
    let name = content.windows(5).position(|bytes| bytes == b"llama");
    content[name.unwrap()..][..5].copy_from_slice(b"mamba");
    setup.hub.commit(GGUF_FILE, content);
    setup
        .hub
        .fail(GGUF_FILE, Fault::CutAt(CHECKED_BYTES), ALWAYS);
    assert_fails(&mut setup.inspect(ID), &[GGUF_FILE, "mamba"]);
    assert_eq!(names_in(&setup.cached("blobs")).len(), 1);
}
