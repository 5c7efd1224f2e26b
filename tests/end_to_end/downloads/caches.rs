//! Caches that are partial, damaged, read-only, or all that the user has access to.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::time::SystemTime;

use super::*;

/// A user who has fetched the checkpoint once.
fn cached_setup() -> Setup {
    let setup = Setup::new(checkpoint_files());
    setup.assert_opens_checkpoint(&mut setup.inspect(ID), 0);
    setup.hub.take_requests();
    setup
}

/// When anything under `path` was last written.
fn last_write(path: &Path) -> SystemTime {
    let own = path.symlink_metadata().unwrap().modified().unwrap();
    let entries = fs::read_dir(path).into_iter().flatten();
    entries.fold(own, |last, entry| {
        last.max(last_write(&entry.unwrap().path()))
    })
}

#[test]
fn a_whole_cache_is_only_read() {
    let setup = cached_setup();
    let home = setup.home.path("");
    let before = last_write(Path::new(&home));
    setup.assert_opens_checkpoint(&mut setup.inspect(ID), 0);
    assert_eq!(setup.hub.take_requests().len(), 1);
    // A commit never changes, so there is nothing to ask.
    let pinned = format!("{ID}@{}", commit_hash(0));
    setup.assert_opens_checkpoint(&mut setup.inspect(&pinned), 0);
    assert!(setup.hub.take_requests().is_empty());
    assert_eq!(last_write(Path::new(&home)), before);
}

#[test]
fn a_cache_that_cannot_be_written_serves_the_commit_that_it_has() {
    let setup = cached_setup();
    // Permissions do not stop the superuser, but a file in the place of a folder does.
    for folder in [setup.home.path("hub/.locks"), setup.cached("trees")] {
        fs::remove_dir_all(&folder).unwrap();
        fs::write(&folder, "").unwrap();
    }
    setup.assert_opens_checkpoint(&mut setup.inspect(ID), 0);
    setup.hub.commit("README.md", "Another card.");
    let notices = setup.assert_opens_checkpoint(&mut setup.inspect(ID), 0);
    assert!(notices.contains("using the cached commit"), "{notices}");
    assert_fails(&mut setup.inspect("acme/tiny:Q8_0"), &["HF_HUB_CACHE"]);
}

#[test]
fn a_whole_cache_stands_in_for_a_failing_hub_without_a_long_wait() {
    let setup = cached_setup();
    for fault in [status(500, &[]), status(429, &["retry-after: 300"])] {
        setup.hub.fail("/", fault, ALWAYS);
        let notices = setup.assert_opens_checkpoint(&mut setup.inspect(ID), 0);
        assert!(notices.contains("the hub answered"), "{notices}");
    }
}

#[test]
fn a_gated_model_needs_a_token_only_until_it_is_cached() {
    let setup = Setup::new(checkpoint_files());
    setup.hub.state().gate = Some("right");
    for id in [ID, "acme/tiny:Q8_0"] {
        assert_fails(&mut setup.inspect(id), &["gated", "set HF_TOKEN"]);
    }
    let causes = ["accept its terms", "account"];
    assert_fails(setup.inspect(ID).env("HF_TOKEN", "other"), &causes);
    setup.assert_opens_checkpoint(setup.inspect(ID).env("HF_TOKEN", "right"), 0);
    setup.assert_opens_checkpoint(&mut setup.inspect(ID), 0);

    // Without a stored listing, there is only the one in which the hub hides the hashes.
    fs::remove_dir_all(setup.cached("trees")).unwrap();
    setup.assert_opens_checkpoint(&mut setup.inspect(ID), 0);
    assert!(!Path::new(&setup.cached("trees")).exists());

    setup.hub.commit("README.md", "Another card.");
    let notices = setup.assert_opens_checkpoint(&mut setup.inspect(ID), 0);
    assert!(notices.contains("gated"), "{notices}");
}

#[test]
fn a_partial_cache_is_never_taken_for_a_whole_one() {
    let setup = cached_setup();
    let settings = setup.in_snapshot(0, "serve_config.json");
    fs::remove_file(fs::canonicalize(&settings).unwrap()).unwrap();
    fs::remove_file(settings).unwrap();
    assert_fails(&mut setup.inspect_offline(ID), &["lacks serve_config.json"]);
    setup.hub.fail("/", status(403, &[]), ALWAYS);
    assert_fails(&mut setup.inspect(ID), &["403", "lacks serve_config.json"]);

    // An older client stores no listing. With the card and no guesses, it fetched everything.
    fs::remove_dir_all(setup.cached("trees")).unwrap();
    setup.assert_opens(&mut setup.inspect_offline(ID), 0, "");
    let folder = setup.in_snapshot(0, "");
    let causes = ["only some of the model's files", &folder];
    let guesses = setup.cached(&format!(".no_exist/{}", commit_hash(0)));
    fs::create_dir_all(&guesses).unwrap();
    assert_fails(&mut setup.inspect_offline(ID), &causes);
    fs::remove_dir(guesses).unwrap();
    fs::remove_file(setup.in_snapshot(0, "README.md")).unwrap();
    assert_fails(&mut setup.inspect_offline(ID), &causes);

    setup.hub.recover();
    setup.assert_opens_checkpoint(&mut setup.inspect(ID), 0);
}

#[test]
fn an_error_that_was_cached_as_a_file_is_replaced() {
    let setup = cached_setup();
    // The second text has the size of the right one.
    for (name, text) in [
        ("config.json", r#"{"error":"Too Many Requests"}"#),
        ("serve_config.json", &SERVE_CONFIG.replace("0.7", "9.9")),
    ] {
        fs::write(setup.in_snapshot(0, name), text).unwrap();
        assert_fails(&mut setup.inspect_offline(ID), &[name]);
        setup.assert_opens_checkpoint(&mut setup.inspect(ID), 0);
        assert_eq!(setup.hub.take_downloads(), [name]);
    }
    setup.assert_cache_is_sound();
}

#[test]
fn a_download_waits_for_the_lock_of_another_client_and_uses_its_blob() {
    let setup = Setup::new(checkpoint_files());
    let content = &checkpoint_files()[GGUF_FILE];
    let hash = blob_name(GGUF_FILE, content);
    let lock = format!("hub/.locks/models--acme--tiny/{hash}.lock");
    let lock = File::open(setup.home.write(&lock, "")).unwrap();
    lock.lock().unwrap();

    let mut waiting = setup.inspect("acme/tiny:Q8_0").spawn().unwrap();
    let mut stderr = BufReader::new(waiting.stderr.take().unwrap());
    let mut line = String::new();
    stderr.read_line(&mut line).unwrap();
    fs::write(setup.cached(&format!("blobs/{hash}")), content).unwrap();
    lock.unlock().unwrap();
    assert!(waiting.wait().unwrap().success());
    assert!(line.contains("waiting for another download"), "{line}");
    assert!(setup.hub.take_downloads().is_empty());
    let link = fs::read_link(setup.in_snapshot(0, GGUF_FILE)).unwrap();
    assert_eq!(link, Path::new("../../blobs").join(hash));
}
