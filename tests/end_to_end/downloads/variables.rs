//! The environment variables, which mean what they mean to `huggingface_hub`.

use super::*;

#[test]
fn the_token_is_found_as_pythons_client_finds_it_and_stays_off_the_storage_server() {
    type Variables = &'static [(&'static str, &'static str)];

    let cases: [(Variables, Option<&str>); 6] = [
        (&[], Some("stored")),
        (&[("HF_TOKEN", "new\n")], Some("new")),
        (
            &[("HF_TOKEN", ""), ("HUGGING_FACE_HUB_TOKEN", "old")],
            Some("old"),
        ),
        (&[("HF_TOKEN_PATH", "$HF_HOME/other")], Some("elsewhere")),
        (&[("HF_HUB_DISABLE_IMPLICIT_TOKEN", "0")], Some("stored")),
        (&[("HF_HUB_DISABLE_IMPLICIT_TOKEN", "yes")], None),
    ];
    for (variables, token) in cases {
        let setup = Setup::new(checkpoint_files());
        setup.home.write("token", "stored\r\n");
        setup.home.write("other", "elsewhere");
        setup.assert_opens_checkpoint(setup.inspect(ID).envs(variables.iter().copied()), 0);
        for request in setup.hub.take_requests() {
            let expected = token.filter(|_| !request.is_for_storage);
            assert_eq!(request.token.as_deref(), expected, "{variables:?}");
        }
    }
}

#[test]
fn the_cache_is_where_pythons_client_has_it() {
    for (variable, value, cache) in [
        ("HF_HOME", "", ".cache/huggingface/hub"),
        ("HF_HOME", "~/x", "x/hub"),
        ("XDG_CACHE_HOME", "$HOME/y", "y/huggingface/hub"),
        ("HUGGINGFACE_HUB_CACHE", "${HOME}/z", "z"),
        ("HF_HUB_CACHE", "~/w", "w"),
    ] {
        let setup = Setup::new(checkpoint_files());
        let mut inspect = setup.inspect(ID);
        inspect
            .current_dir(setup.home.path(""))
            .env("HOME", setup.home.path("user"))
            .env_remove("HF_HOME")
            .env(variable, value);
        result_of(&mut inspect, "");
        let revision = format!("user/{cache}/models--acme--tiny/refs/main");
        let commit = fs::read_to_string(setup.home.path(&revision));
        assert_eq!(commit.unwrap(), commit_hash(0), "{variable}");
    }
}

#[test]
fn the_offline_variable_of_transformers_counts_too() {
    let setup = Setup::new(checkpoint_files());
    let mut inspect = setup.inspect(ID);
    inspect.env("TRANSFORMERS_OFFLINE", "1");
    assert_fails(&mut inspect, &["TRANSFORMERS_OFFLINE"]);
    assert!(setup.hub.take_requests().is_empty());
    setup.assert_opens_checkpoint(inspect.env("HF_HUB_OFFLINE", "0"), 0);
}
