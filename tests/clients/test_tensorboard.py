"""Tests that the real TensorBoard shows what a training logs in metrics.jsonl, during the run and after it."""

import json
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import urlopen

import pytest
from conftest import FULMEN, ROOT
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

MODEL = ROOT / "tests/fixtures/llama"
TRAIN = [FULMEN, "train", "--model", MODEL, "--data", "rows.jsonl", "--out", "tuned", "--batch", "3"]
VALIDATE = ["--validation", "validation.jsonl", "--validate-every", "2"]
TIMEOUT_SECONDS = 60


def rows(numbers):
    questions = {
        "late": {"type": "noul"},
        "team": {"type": "choice", "criteria": {"billing": None, "shipping": None}},
    }
    lines = []
    for number in numbers:
        labels = {"late": number % 2 == 0, "team": "billing" if number % 3 else "shipping"}
        lines.append(json.dumps({"state": f"ticket {number}", "questions": questions, "labels": labels}) + "\n")
    return "".join(lines)


@pytest.fixture
def project(tmp_path):
    (tmp_path / "rows.jsonl").write_text(rows(range(6)))
    (tmp_path / "validation.jsonl").write_text(rows(range(6, 9)))
    return tmp_path


def run(project, *command):
    subprocess.run(command, cwd=project, check=True, stdout=subprocess.DEVNULL)


def logged_events(folder):
    path = folder / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def logged_curves(folder):
    """The steps and values that each tag must have, according to metrics.jsonl. TensorBoard has 32-bit floats."""
    curves = {}
    for event in logged_events(folder):
        if event["event"] == "step":
            values = {f"train/{name}": event[name] for name in ["loss", "learning_rate", "gradient_norm", "epoch"]}
            values |= {f"speed/{name}_per_second": event[name] / event["seconds"] for name in ["questions", "tokens"]}
        else:
            groups = {"validation": event["overall"]}
            groups |= {f"validation_{kind}": scores for kind, scores in event["by_type"].items()}
            names = ["accuracy", "nll", "brier", "ece"]
            values = {f"{group}/{name}": scores[name] for group, scores in groups.items() for name in names}
        for tag, value in values.items():
            curves.setdefault(tag, []).append((event["step"], pytest.approx(value, rel=1e-6)))
    return curves


def event_folder(folder):
    [file] = folder.rglob("*tfevents*")
    return file.parent


def accumulated_curves(folder):
    accumulator = EventAccumulator(str(event_folder(folder))).Reload()
    tags = accumulator.Tags()["scalars"]
    return {tag: [(point.step, point.value) for point in accumulator.Scalars(tag)] for tag in tags}


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)


@contextmanager
def tensorboard(logdir, load_fast):
    """Serves `logdir`, and yields a function that lists the curves of each run."""
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", logdir, "--host", "127.0.0.1", "--port", "0"]
    command += ["--reload_interval", "1", "--load_fast", load_fast]
    log = logdir / "server.log"
    with log.open("w") as stderr, subprocess.Popen(command, stderr=stderr) as server:
        try:
            find_url = re.compile(r"http://127\.0\.0\.1:\d+/").search
            wait_until(lambda: find_url(log.read_text()) or server.poll() is not None)
            url = find_url(log.read_text())
            assert url, log.read_text()

            def get(route, **query):
                with urlopen(f"{url[0]}data/plugin/scalars/{route}?{urlencode(query)}") as response:
                    return json.load(response)

            def curve(name, tag):
                return [(step, value) for _, step, value in get("scalars", run=name, tag=tag)]

            def runs():
                try:
                    return {name: {tag: curve(name, tag) for tag in tags} for name, tags in get("tags").items()}
                except HTTPError:
                    # The server may drop a run between two requests.
                    return {}

            yield runs
        finally:
            server.terminate()


def assert_shows_only(runs, folder):
    name = str(event_folder(folder).relative_to(folder.parent))
    expected = {name: logged_curves(folder)}
    assert expected[name]["train/loss"]
    wait_until(lambda: runs() == expected)
    assert runs() == expected


def test_the_events_equal_the_metrics_and_stay_out_of_an_export(project):
    run(project, *TRAIN, *VALIDATE, "--epochs", "2")
    curves = accumulated_curves(project / "tuned")
    assert curves == logged_curves(project / "tuned")
    assert [step for step, _ in curves["train/loss"]] == list(range(1, 9))
    assert {"validation/nll", "validation_noul/accuracy", "validation_choice/ece"} <= curves.keys()

    accumulator = EventAccumulator(str(event_folder(project / "tuned"))).Reload()
    times = [point.wall_time for point in accumulator.Scalars("train/loss")]
    seconds = [event["seconds"] for event in logged_events(project / "tuned") if event["event"] == "step"]
    assert times[-1] - times[0] == pytest.approx(sum(seconds[1:]), abs=1e-4)
    assert times[-1] == pytest.approx(time.time(), abs=TIMEOUT_SECONDS)

    [file] = event_folder(project / "tuned").iterdir()
    assert re.fullmatch(r"tuned/tensorboard-\d+/events\.out\.tfevents\.fulmen", str(file.relative_to(project)))
    run(project, FULMEN, "export", "--model", "tuned", "--to", "safetensors", "--no-self-check", "--out", "release")
    assert list(project.rglob("*tfevents*")) == [file]


# TensorBoard has two readers of event files, one in Rust and one in Python, which keep what they read in other ways.
@pytest.mark.parametrize("load_fast", ["true", "false"])
def test_an_open_tensorboard_shows_each_step_once_through_a_stop_a_kill_and_an_overwrite(project, load_fast):
    unfinished = project / "tuned.training"
    command = [*TRAIN, *VALIDATE, "--epochs", "40"]

    @contextmanager
    def training_until(event_count):
        with subprocess.Popen(command, cwd=project) as training:
            try:
                wait_until(lambda: len(logged_events(unfinished)) >= event_count or training.poll() is not None)
                yield training
            finally:
                training.kill()

    with tensorboard(project, load_fast) as runs:
        with training_until(3) as training:
            training.send_signal(signal.SIGINT)
            assert training.wait() == 130
        assert_shows_only(runs, unfinished)
        checkpointed = logged_curves(unfinished)["train/loss"]

        # This start is watched while it lives. It logs steps after the checkpoint, which the next one takes again.
        with training_until(len(logged_events(unfinished)) + 3) as training:
            training.send_signal(signal.SIGSTOP)

            def shown_losses():
                return [curves.get("train/loss", []) for curves in runs().values()]

            wait_until(lambda: [len(losses) > len(checkpointed) for losses in shown_losses()] == [True])
            [losses] = shown_losses()
            assert len(losses) > len(checkpointed)
            assert losses[: len(checkpointed)] == checkpointed

        run(project, *command)
        assert not unfinished.exists()
        assert [step for step, _ in logged_curves(project / "tuned")["train/loss"]] == list(range(1, 161))
        assert_shows_only(runs, project / "tuned")

        # The new run is shorter, and has no validation.
        run(project, *TRAIN, "--epochs", "1", "--seed", "1", "--overwrite")
        assert_shows_only(runs, project / "tuned")
        assert len(list((project / "tuned").glob("tensorboard-*"))) == 1


def test_a_recipe_that_trains_again_keeps_the_old_curves_apart(project):
    for epochs in [2, 1]:
        recipe = f'model = "{MODEL}"\n[data]\ntrain = "rows.jsonl"\n[train]\nbatch = 3\nepochs = {epochs}\n'
        (project / "recipe.toml").write_text(recipe + "[export]\nself_check = false\n")
        run(project, FULMEN, "run", "recipe.toml", "--out", "run")
    assert len(list(project.rglob("*tfevents*"))) == 2
    for name, step_count in [("adapter.previous", 8), ("adapter", 4)]:
        curves = accumulated_curves(project / "run" / name)
        assert curves == logged_curves(project / "run" / name)
        assert len(curves["train/loss"]) == step_count
