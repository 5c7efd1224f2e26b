"""Rows in memory are read as the commands read the files that their own libraries write."""

import datetime
import json
import shutil
from pathlib import Path

import datasets
import numpy
import pandas
import polars
import pyarrow
import pytest
from support import MODEL, QUESTIONS, ROOT, command, read_answers, sample_frame, sample_rows

import fulmen

FRAME = sample_frame("test").head(12)


def commands_answers(data):
    command("predict", "--model", MODEL, "--data", data, "--questions", "questions.json", "--out", "answers.parquet")
    return read_answers("answers.parquet")


def commands_scores(data):
    return command("eval", "--model", MODEL, "--data", data, "--questions", "questions.json")


@pytest.mark.parametrize(
    "convert",
    [
        pyarrow.Table.from_pandas,
        polars.from_pandas,
        lambda frame: polars.from_pandas(frame).with_columns(polars.col("team").cast(polars.Categorical), empty=None),
        lambda frame: frame.to_dict("records"),
        lambda frame: frame.set_index("id"),
    ],
    ids=["pyarrow", "polars", "polars with a category and an empty column", "dicts", "a named index"],
)
def test_each_kind_of_table_gets_the_commands_answers(model, convert):
    FRAME.to_parquet("rows.parquet")
    assert model.predict(convert(FRAME), questions=QUESTIONS) == commands_answers("rows.parquet")


def test_a_shuffled_frame_with_categories_and_gaps_is_scored_as_its_file():
    frame = FRAME.astype({"team": "category", "mood": float}).sample(frac=1, random_state=0)
    frame.loc[3, "mood"] = float("nan")
    frame.to_parquet("rows.parquet")
    scores = fulmen.evaluate(model=MODEL, data=frame, questions=QUESTIONS)
    assert scores["overall"]["count"] == len(frame) * len(QUESTIONS) - 1
    assert scores == commands_scores("rows.parquet")


def test_a_dataset_keeps_its_selection_and_the_names_of_its_classes(model):
    dataset = datasets.Dataset.from_pandas(FRAME).class_encode_column("team").shuffle(seed=0).select(range(7))
    dataset.save_to_disk("rows")
    assert [row["id"] for row in model.predict(dataset, questions=QUESTIONS)] == list(dataset["id"])
    assert fulmen.evaluate(model=MODEL, data=dataset, questions=QUESTIONS) == commands_scores("rows")


def test_answers_can_go_to_a_file(model):
    assert model.predict_to_file(FRAME, "own.jsonl", questions=QUESTIONS) == len(FRAME)
    answers = [json.loads(line) for line in Path("own.jsonl").read_text().splitlines()]
    assert [answer["id"] for answer in answers] == list(FRAME["id"])


def test_messages_name_the_keyword_and_not_a_temporary_file():
    rows = sample_rows("test")[:3]
    rows[1]["labels"]["team"] = "nobody"
    with pytest.raises(fulmen.Error, match="^<data>, line 2: "):
        fulmen.evaluate(model=MODEL, data=rows)
    with pytest.raises(fulmen.Error, match="^<questions>"):
        fulmen.evaluate(model=MODEL, data=FRAME, questions={"team": {"type": "chioce"}})


def test_the_path_of_an_image_is_relative_to_the_current_folder():
    shutil.copy(ROOT / "tests/fixtures/images/tall.png", "photo.png")
    row = {"state": "", "image": "photo.png", "questions": {"cat": {"type": "noul", "instructions": "A cat?"}}}
    Path("rows.jsonl").write_text(json.dumps(row))
    seeing = fulmen.Model(ROOT / "tests/fixtures/qwen3_5")
    assert seeing.predict([row]) == seeing.predict("rows.jsonl")


def test_no_rows_are_an_error(model):
    for rows in [[], pandas.DataFrame({"text": pandas.Series([], dtype=str)})]:
        with pytest.raises(fulmen.Error, match="<rows>"):
            model.predict(rows, questions=QUESTIONS)


@pytest.mark.parametrize("missing", [None, float("nan"), ""])
@pytest.mark.parametrize("position", [0, 1, 2])
def test_an_empty_row_never_shifts_the_later_answers(model, missing, position):
    texts = ["Late.", "Broken."]
    texts.insert(position, missing)
    with pytest.raises(fulmen.Error, match=f"^<rows>, line {position + 1}: its record is empty"):
        model.predict(pandas.DataFrame({"text": texts}), questions=QUESTIONS)


def test_a_file_in_the_current_folder_gives_no_questions_to_rows_in_memory(model):
    Path("dataset.json").write_text(json.dumps({"questions": QUESTIONS}))
    Path("rows.jsonl").write_text('{"state": "Late."}')
    assert "team" in model.predict("rows.jsonl")[0]
    with pytest.raises(fulmen.Error, match="questions"):
        model.predict([{"state": "Late."}])


PLUS_ONE = datetime.timezone(datetime.timedelta(hours=1))


@pytest.mark.parametrize(
    ("value", "spelled"),
    [
        (numpy.float32(49.2), 49.2),
        (pandas.Timestamp("2024-03-05"), "2024-03-05"),
        (numpy.datetime64("2024-03-05T14:30:00.5", "ns"), "2024-03-05 14:30:00.500"),
        (datetime.datetime(2024, 3, 5, 14, 30, tzinfo=PLUS_ONE), "2024-03-05 14:30:00+01:00"),
        (pandas.Timestamp("2024-03-05 14:30", tz="Europe/Paris"), "2024-03-05 13:30:00+00:00"),
        (numpy.timedelta64(2, "D").astype("timedelta64[ns]"), "2 days"),
        (pandas.Timedelta(minutes=90), "1 hour 30 minutes"),
        (numpy.array([0.1, 0.2], dtype="float32"), [0.1, 0.2]),
        (float("nan"), None),
    ],
    ids=str,
)
def test_a_value_gives_one_prompt_in_a_frame_in_a_dict_and_in_a_request(model, value, spelled):
    file = {"state": ["text", "extra"], "questions": QUESTIONS}
    expected = model.predict([{"text": "Late.", "extra": spelled}], questions=file)
    assert expected != model.predict([{"text": "Late.", "extra": "other"}], questions=file)
    assert model.predict([{"text": "Late.", "extra": value}], questions=file) == expected
    assert model.predict(pandas.DataFrame({"text": ["Late."], "extra": [value]}), questions=file) == expected
    answers = [model.decide({"extra": extra}, QUESTIONS)["answers"] for extra in [value, spelled]]
    assert answers[0] == answers[1]


def test_a_column_of_mixed_types_is_named(model):
    with pytest.raises(fulmen.UsageError, match="rows is not a valid table .*column order"):
        model.predict(pandas.DataFrame({"text": ["a", "b"], "order": [1, "x"]}), questions=QUESTIONS)


def test_texts_alone_are_refused_with_the_form_that_is_needed(model):
    with pytest.raises(fulmen.UsageError, match="a single column"):
        model.predict(FRAME["text"], questions=QUESTIONS)
    with pytest.raises(fulmen.UsageError, match="must be a dict"):
        model.predict(["Late."], questions=QUESTIONS)
