"""The functions give the commands' results and errors."""

import html
import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import pandas
import pytest
from support import COMMAND, MODEL, QUESTIONS, command, read_answers, sample_frame, sample_rows

import fulmen


def without_times(summary):
    return {key: value for key, value in summary.items() if key not in ("seconds", "questions_per_second")}


def manifest_in(folder):
    """The stored manifest without its format and version, which is how `export` prints it."""
    stored = json.loads(Path(folder, "manifest.json").read_text())
    return {key: value for key, value in stored.items() if key not in ("format", "version")}


def test_a_frame_goes_through_train_calibrate_export_and_predict_as_in_the_commands():
    frames = {part: sample_frame(part).head(40) for part in ["train", "calibration", "test"]}
    for part, frame in frames.items():
        frame.to_parquet(f"{part}.parquet")

    # No temperature can be fitted until the random model has learned at least which answers are common.
    trained = fulmen.train(
        model=MODEL, data=frames["train"], questions=QUESTIONS, out="py/tuned", rank=2, lessons=0, learning_rate=0.02
    )
    expected = command(
        *["train", "--model", MODEL, "--data", "train.parquet", "--questions", "questions.json"],
        *["--out", "cli/tuned", "--rank", 2, "--lessons", 0, "--learning-rate", 0.02],
    )
    assert without_times(trained) == without_times(expected)
    weights = "tuned/adapter_model.safetensors"
    assert Path("py", weights).read_bytes() == Path("cli", weights).read_bytes()
    assert trained.report_html == Path("py/tuned/training.html").read_text()

    fitted = fulmen.calibrate(model="py/tuned", data=frames["calibration"], always_refit=True, out="py.json")
    expected = command(
        "calibrate", "--model", "cli/tuned", "--data", "calibration.parquet", "--always-refit", "--out", "cli.json"
    )
    # The rest of the result holds the hash of the rows' file.
    for key in ["values", "fits", "policies"]:
        assert fitted[key] == expected[key]

    manifest = fulmen.export(model="py/tuned", calibration="py.json", to=["Q8_0"], out="py/release")
    expected = command(
        "export", "--model", "cli/tuned", "--calibration", "cli.json", "--to", "Q8_0", "--out", "cli/release"
    )
    assert manifest == manifest_in("py/release")
    assert [file["path"] for file in manifest["artifacts"]] == [file["path"] for file in expected["artifacts"]]

    answers = fulmen.Model("py/release").predict(frames["test"])
    command("predict", "--model", "cli/release", "--data", "test.parquet", "--out", "answers.parquet")
    assert answers == read_answers("answers.parquet")

    scores = fulmen.evaluate(model="py/release", data=frames["test"])
    assert scores == command("eval", "--model", "cli/release", "--data", "test.parquet")


def test_decide_gives_the_commands_answers_under_the_same_settings():
    state = {"note": "Café order 😀", "account": 123456789012345678901234567890}
    Path("request.json").write_text(json.dumps({"state": state, "questions": QUESTIONS, "debug": True}))
    expected = command("decide", "--model", MODEL, "--weights", "q8_0", "--temperature", 2, "request.json")
    response = fulmen.Model(MODEL, weights="q8_0", temperature=2).decide(state, QUESTIONS, debug=True)
    assert response.keys() == expected.keys()
    assert response["answers"] == expected["answers"]
    assert response["debug"] == expected["debug"]


def test_a_report_is_displayed_in_a_sandbox():
    scores = fulmen.evaluate(model=MODEL, data=sample_rows("test")[:5], report="page.html")
    frame = scores._repr_html_()
    assert frame.startswith('<iframe sandbox="" ')
    assert html.unescape(frame.split('srcdoc="')[1].split('"')[0]) == Path("page.html").read_text()


def test_there_is_a_report_unless_it_is_turned_off():
    rows = sample_rows("test")[:5]
    assert "<h1" in fulmen.evaluate(model=MODEL, data=rows).report_html
    assert fulmen.evaluate(model=MODEL, data=rows, report=False)._repr_html_() is None


def test_notices_are_logged_as_warnings(caplog):
    fulmen.Model(MODEL)
    notices = [text for name, level, text in caplog.record_tuples if (name, level) == ("fulmen", logging.WARNING)]
    assert any("not calibrated" in text for text in notices)


def test_an_error_has_the_commands_message():
    Path("rows.jsonl").write_text(json.dumps(sample_rows("test")[0]) + "\n{\n")
    with pytest.raises(subprocess.CalledProcessError) as failed:
        command("eval", "--model", MODEL, "--data", "rows.jsonl")
    with pytest.raises(fulmen.Error, match="--skip-bad") as raised:
        fulmen.evaluate(model=MODEL, data="rows.jsonl")
    assert str(raised.value) == json.loads(failed.value.stdout)["error"]["message"]


def test_a_failed_gate_is_an_error_with_the_manifest():
    Path("strict.toml").write_text("[export]\nto = ['Q8_0']\n[export.gates]\ndefault = { max_mean_change = 1e-9 }\n")
    with pytest.raises(fulmen.Error, match="a gate failed") as raised:
        fulmen.export(recipe="strict.toml", model=MODEL, data=sample_rows("test")[:20], out="release")
    assert raised.value.result == manifest_in("release")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"valdation": pandas.DataFrame()}, "did you mean validation?"),
        ({"rank": "many"}, "invalid value 'many'"),
        ({"overwrite": "no"}, "true or false"),
        ({"rank": object()}, "rank cannot be"),
        ({"out": None}, "--out"),
        ({"data": {"text": ["a"]}}, "a list of dicts"),
    ],
)
def test_a_misused_keyword_is_explained(settings, message):
    with pytest.raises(fulmen.UsageError) as raised:
        fulmen.train(**{"model": MODEL, "data": "rows.jsonl", "out": "tuned", **settings})
    assert message in str(raised.value)


def test_a_bad_request_is_an_error(model):
    with pytest.raises(fulmen.Error, match="question"):
        model.decide("Late.", {})


def test_the_module_is_the_command_too():
    version = subprocess.check_output([sys.executable, "-m", "fulmen", "--version"], text=True)
    assert version == f"fulmen {fulmen.__version__}\n"
    assert subprocess.run([COMMAND, "no-such-command"], capture_output=True).returncode == 2


def test_a_path_need_not_be_unicode_and_may_start_with_a_dash():
    name = os.fsdecode(b"-caf\xe9.jsonl")
    Path(name).write_text(json.dumps(sample_rows("test")[0]))
    assert fulmen.evaluate(model=MODEL, data=name)["overall"]["count"] == len(QUESTIONS)
    assert command("eval", "--model", MODEL, f"--data={name}")["overall"]["count"] == len(QUESTIONS)


def test_false_wins_over_a_recipes_true():
    rows = sample_rows("train")[:3]
    rows[1]["labels"]["team"] = "nobody"
    Path("recipe.toml").write_text("[data]\nskip_bad = true\n")
    fulmen.train(recipe="recipe.toml", model=MODEL, data=rows, dry_run=True)
    for is_skipped in [False, pandas.Series([0]).any()]:
        with pytest.raises(fulmen.Error, match="^<data>, line 2: "):
            fulmen.train(recipe="recipe.toml", model=MODEL, data=rows, dry_run=True, skip_bad=is_skipped)
