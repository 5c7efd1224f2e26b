"""Long calls show their progress, stop on Ctrl-C, and let other threads run."""

import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
from support import MODEL, QUESTIONS, sample_frame

import fulmen
from fulmen import _native, _progress

# These are too many rows to answer before a test has interrupted the call.
MANY_ROWS = [{"text": f"Parcel {number} is late."} for number in range(20_000)]


@contextmanager
def interrupted_when(is_due):
    """Sends this process Ctrl-C once `is_due` holds for a task. It does so from Python, which takes the GIL."""
    has_ended = threading.Event()

    def interrupt():
        while not has_ended.wait(0.001):
            if any(is_due(task) for task in _native.running_tasks()):
                os.kill(os.getpid(), signal.SIGINT)
                return

    # A shell starts its background jobs with the signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    thread = threading.Thread(target=interrupt)
    thread.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        has_ended.set()
        thread.join()


def test_an_interrupted_training_on_a_frame_resumes_to_the_same_adapter(caplog):
    def train(out):
        frame = sample_frame("train").head(60)
        return fulmen.train(model=MODEL, data=frame, questions=QUESTIONS, out=out, lessons=0, batch=2, epochs=2)

    with interrupted_when(lambda task: task.name == "training" and task.position > 0):
        train("resumed")
    assert "stopped after step" in caplog.text
    assert not Path("resumed").exists()

    assert train("resumed")["resumed_at"] > 0
    train("whole")
    weights = "adapter_model.safetensors"
    assert Path("resumed", weights).read_bytes() == Path("whole", weights).read_bytes()


def test_an_interrupted_predict_keeps_its_journal_and_leaves_the_model_usable(model):
    before = model.predict(MANY_ROWS[:3], questions=QUESTIONS)
    with interrupted_when(lambda task: task.name == "answering <rows>" and task.position > 0):
        model.predict_to_file(MANY_ROWS, "answers.jsonl", questions=QUESTIONS)
    assert sorted(os.listdir()) == ["answers.jsonl.partial", "questions.json"]
    assert _native.running_tasks() == []
    assert model.predict(MANY_ROWS[:3], questions=QUESTIONS) == before


def test_a_long_task_gets_a_bar(model, capsys):
    first_seen = {}

    def has_run_for_a_while(task):
        seconds = time.monotonic() - first_seen.setdefault(task.id, time.monotonic())
        return task.name == "answering <rows>" and seconds > 3 * _progress.BAR_DELAY_SECONDS

    with interrupted_when(has_run_for_a_while):
        model.predict(MANY_ROWS, questions=QUESTIONS)
    bars = capsys.readouterr().err
    assert "answering <rows>" in bars
    assert f"/{len(MANY_ROWS)}" in bars


def test_other_threads_run_during_decide(model):
    questions = {f"q{number}": {"type": "noul", "instructions": f"{number} times? " * 20} for number in range(16)}

    def timed_decide():
        started = time.monotonic()
        model.decide("Late.", questions)
        return started, time.monotonic()

    ticks = []
    with ThreadPoolExecutor() as pool:
        call = pool.submit(timed_decide)
        while not call.done():
            ticks.append(time.monotonic())
            time.sleep(0.0001)
    started, ended = call.result()
    quarter = (ended - started) / 4
    assert any(started + quarter < tick < ended - quarter for tick in ticks)


def test_calls_from_several_threads_each_get_their_own_rows(model):
    tables = [[{"id": f"row-{number}", "text": "Late."}] for number in range(8)]
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(lambda rows: model.predict(rows, questions=QUESTIONS), tables)
        assert [rows[0]["id"] for rows in answers] == [rows[0]["id"] for rows in tables]


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_process_gets_an_error_instead_of_a_hang(model):
    def use_model():
        with pytest.raises(fulmen.Error, match="spawn"):
            model.decide("Late.", QUESTIONS)
        with pytest.raises(fulmen.Error, match="spawn"):
            fulmen.Model(MODEL)

    child = multiprocessing.get_context("fork").Process(target=use_model, daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 0
