"""Write tests/fixtures/tables: tables as pandas, Hugging Face datasets and spreadsheet libraries save them.

`cells.json` holds the cells that each file must give. They are what the same libraries read back from the file,
spelled by Python.
"""

import ast
import base64
import datetime
import decimal
import io
import json
import shutil
import warnings
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import xlwt
from PIL import Image

OUT = Path(__file__).parent.parent / "fixtures" / "tables"
Rows = list[dict[str, Any]]


def duration_words(duration: datetime.timedelta) -> str:
    """Spells a duration as `1 day 2.5 seconds`."""
    parts = pd.Timedelta(abs(duration)).components
    counts = {"day": parts.days, "hour": parts.hours, "minute": parts.minutes}
    counts["second"] = parts.seconds + parts.milliseconds / 1000
    words = " ".join(f"{count:g} {unit}{'' if count == 1 else 's'}" for unit, count in counts.items() if count)
    return ("minus " if duration < datetime.timedelta() else "") + (words or "0 seconds")


def cell(value: Any) -> Any:
    """Returns the JSON value that a cell must give."""
    if isinstance(value, dict):
        if value.keys() == {"bytes", "path"}:
            return cell(value["bytes"] or value["path"])
        return {key: cell(item) for key, item in value.items()}
    if isinstance(value, list | np.ndarray):
        return [cell(item) for item in value]
    if pd.isna(value) or value == "":
        return None
    if isinstance(value, bytes):
        return "data:image/png;base64," + base64.b64encode(value).decode()
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, datetime.date | datetime.time | decimal.Decimal):
        return str(value)
    if isinstance(value, datetime.timedelta):
        return duration_words(value)
    if isinstance(value, np.floating):
        return float(str(value))
    return value.item() if isinstance(value, np.generic) else value


def rows_of(frame: pd.DataFrame) -> Rows:
    """Returns a frame's cells. Its index counts only if it has a name."""
    if frame.index.name:
        frame = frame.assign(**{frame.index.name: frame.index})
    return [{name: cell(frame[name].iloc[row]) for name in frame} for row in range(len(frame))]


def png() -> bytes:
    """Returns a small image file."""
    file = io.BytesIO()
    Image.new("RGB", (2, 2), "red").save(file, "PNG")
    return file.getvalue()


def write_plain_tables(cells: dict[str, Rows]) -> None:
    """Writes one frame, with a shuffled index and missing values, in each of pandas' formats."""
    columns = {
        "text": ["Café – it’s late", 'Two\nlines, "quoted"', "NaN"],
        "code": ["01", "1", None],
        "angry": [True, False, True],
        "urgency": [2, 0, 1],
        "share": [0.25, np.nan, 1.5],
    }
    frame = pd.DataFrame(columns, index=[7, 3, 5])
    as_text: dict[str, Any] = {"dtype": str, "keep_default_na": False, "index_col": 0}
    frame.to_csv(OUT / "plain.csv")
    cells["plain.csv"] = rows_of(pd.read_csv(OUT / "plain.csv", **as_text))
    # Reading the file without `index_col` and saving it again adds the column "Unnamed: 0".
    pd.read_csv(OUT / "plain.csv", dtype=str, keep_default_na=False).to_csv(OUT / "resaved.tsv", sep="\t")
    cells["resaved.tsv"] = cells["plain.csv"]

    frame.to_json(OUT / "plain.jsonl", orient="records", lines=True)
    frame.to_parquet(OUT / "plain.parquet")
    frame.to_feather(OUT / "plain.feather")
    frame.to_excel(OUT / "plain.xlsx")
    frame.to_excel(OUT / "plain.ods", engine="odf")
    # Unlike pandas, Python's json module writes NaN.
    (OUT / "dumped.json").write_text(json.dumps(frame.to_dict("records"), indent=1))
    names = ["plain.jsonl", "plain.parquet", "plain.feather", "plain.xlsx", "plain.ods", "dumped.json"]
    for orient in ["columns", "index", "records", "split", "table"]:
        frame.to_json(OUT / f"{orient}.json", orient=orient, indent=2 if orient == "split" else None)
        names.append(f"{orient}.json")
    cells.update({name: rows_of(frame) for name in names})

    frame.index = pd.RangeIndex(10, 16, 2, name="id")
    frame.to_parquet(OUT / "named-index.parquet")
    cells["named-index.parquet"] = rows_of(pd.read_parquet(OUT / "named-index.parquet"))


def write_typed_tables(cells: dict[str, Rows]) -> None:
    """Writes the types that JSON lacks."""
    moments = pd.to_datetime(["2024-03-05 14:30", "1969-12-31 00:00", None])
    columns = {
        "text": ["a", "b", "c"],
        "when": moments.as_unit("ns"),
        "zoned": moments.tz_localize(datetime.timezone(datetime.timedelta(hours=2))),
        "utc": moments.tz_localize("UTC"),
        "day": [datetime.date(2024, 2, 29), None, datetime.date(1900, 3, 1)],
        "clock": [datetime.time(9, 5), datetime.time(23, 59, 59), None],
        "wait": pd.to_timedelta(["2 days", "-90 min", "1 day 1.5 s"]),
        "single": np.float32([49.2, 0.1, np.nan]),
        "half": np.float16([49.2, 0.1, np.nan]),
        "price": [decimal.Decimal("19.90"), decimal.Decimal("-0.05"), None],
        "count": pd.array([2**64 - 1, None, 0], dtype="UInt64"),
        "kind": pd.Categorical(["b", None, "a"]),
        "tags": [["x", "y"], [], None],
        "meta": [{"a": 1, "b": None}, {"a": 2, "b": "é"}, None],
    }
    frame = pd.DataFrame(columns)
    frame.to_parquet(OUT / "typed.parquet")
    frame.to_feather(OUT / "typed.feather", compression="zstd", chunksize=2)
    cells["typed.parquet"] = cells["typed.feather"] = rows_of(frame)

    # pandas writes a dict or a list as Python prints it.
    nested = {"it's": [None, True, -1.5e-7, 'a"b\\\n\u200b'], "pair": (1, "é")}
    pd.DataFrame({"text": ["a"], "nested": [nested]}).to_csv(OUT / "nested.csv")
    literal = ast.literal_eval(pd.read_csv(OUT / "nested.csv")["nested"][0])
    (OUT / "nested-cell.json").write_text(json.dumps(literal))


def write_whole_rows() -> None:
    """Writes rows that have questions of their own, which differ from row to row."""
    late = {"type": "noul", "instructions": "Is it late?"}
    team = {"type": "choice", "criteria": {"ship": "Parcels", "bill": "Fees"}}
    rows = [
        {"state": "Late.", "questions": {"late": late}, "labels": {"late": True}},
        {"state": "Fees?", "questions": {"team": team}, "labels": {"team": "bill"}},
    ]
    pd.DataFrame(rows).to_csv(OUT / "whole.csv")
    pd.DataFrame(rows).to_json(OUT / "whole.json")
    pd.DataFrame(rows).to_parquet(OUT / "whole.parquet")
    pd.DataFrame(rows).to_excel(OUT / "whole.xlsx")
    other_team = {"type": "choice", "criteria": {"ship": None, "legal": None}}
    rows[0] = {"state": "Sue.", "questions": {"team": other_team}, "labels": {"team": "legal"}}
    pd.DataFrame(rows).to_parquet(OUT / "mixed-options.parquet")


def write_datasets(cells: dict[str, Rows]) -> None:
    """Writes class labels and images as `datasets` stores them."""
    label = datasets.ClassLabel(names=["yes", "no"])
    tag = datasets.ClassLabel(names=["x", "y", "z"])
    features = datasets.Features(
        text=datasets.Value("string"),
        label=label,
        tags=datasets.List(tag),
        inner={"tag": tag},
        image=datasets.Image(decode=False),
    )
    columns: dict[str, Any] = {
        "text": ["a", "b", "c"],
        "label": [0, 1, -1],
        "tags": [[2, 0], [], [1]],
        "inner": [{"tag": 1}, {"tag": 2}, {"tag": 0}],
        "image": [{"bytes": png(), "path": "a.png"}, None, {"bytes": png(), "path": None}],
    }
    dataset = datasets.Dataset.from_dict(columns, features=features)
    dataset.to_parquet(OUT / "classes.parquet")
    dataset.save_to_disk(OUT / "saved", num_shards=2)
    rows = []
    for row in datasets.load_from_disk(OUT / "saved"):
        row["label"] = None if row["label"] == -1 else label.int2str(row["label"])
        row["tags"] = tag.int2str(row["tags"])
        row["inner"]["tag"] = tag.int2str(row["inner"]["tag"])
        rows.append(cell(row))
    cells["classes.parquet"] = cells["saved"] = rows
    cells["saved/data-00000-of-00002.arrow"] = rows[:2]

    small = dataset.select_columns(["text", "label"])
    datasets.DatasetDict(train=small.select([0]), test=small.select([1])).save_to_disk(OUT / "splits")
    cells["splits/test"] = [{"text": "b", "label": "no"}]
    table = small.data.table.set_column(1, "label", pa.array([0, 2, 1]))
    pq.write_table(table.replace_schema_metadata(small.data.schema.metadata), OUT / "unknown-class.parquet")


def write_workbooks(cells: dict[str, Rows]) -> None:
    """Writes workbooks as people lay them out, with a title, a margin and other sheets."""
    header = ["text", "when", "day", "clock", "wait", "sum", "lookup"]
    moment = datetime.datetime(2024, 3, 5, 14, 30)
    times = [moment, moment.date(), datetime.time(9, 5), datetime.timedelta(days=2, hours=3)]
    book = openpyxl.Workbook()
    book.active.title = "Notes"
    book.active.append(["Exported on Monday"])
    sheet = book.create_sheet("Tickets")
    grid: list[list[Any]] = [["Support tickets"], [], header, [" Late ", *times, 0.1 + 0.2, "#N/A"]]
    for row in grid:
        sheet.append([None, *row])
    hidden = book.create_sheet("Old")
    hidden.sheet_state = "hidden"
    hidden.append(["text", "label"])
    hidden.append(["old", 1])
    book.save(OUT / "laid-out.xlsx")
    # A spreadsheet shows 15 digits.
    shown = ["Late", *times, float(f"{0.1 + 0.2:.15g}"), None]
    cells["laid-out.xlsx"] = [cell(dict(zip(header, shown, strict=True)))]

    frame = pd.DataFrame({"text": ["a"], "when": [moment], "day": [moment.date()]})
    frame.to_excel(OUT / "dates.ods", engine="odf")
    old_book = xlwt.Workbook()
    old_sheet = old_book.add_sheet("Rows")
    for column, name in enumerate(frame):
        old_sheet.write(0, column, name)
        old_sheet.write(1, column, frame[name].iloc[0], xlwt.easyxf(num_format_str="YYYY-MM-DD hh:mm"))
    old_book.save(OUT / "dates.xls")
    cells["dates.ods"] = cells["dates.xls"] = rows_of(frame)

    # pandas merges the cells of an index that repeat.
    frame = pd.DataFrame({"group": list("gghii"), "id": range(5), "text": list("abcde")})
    for name, engine in [("merged.xlsx", "openpyxl"), ("merged.ods", "odf")]:
        frame.set_index(["group", "id"]).to_excel(OUT / name, engine=engine)
        cells[name] = rows_of(pd.read_excel(OUT / name, index_col=[0, 1]).reset_index())

    with pd.ExcelWriter(OUT / "two-sheets.xlsx") as writer:
        for name in ["Train", "Test"]:
            pd.DataFrame({"text": [name, "other"], "label": ["a", "b"]}).to_excel(writer, sheet_name=name)


def main() -> None:
    """Writes every fixture."""
    warnings.simplefilter("ignore")
    datasets.disable_progress_bars()
    shutil.rmtree(OUT, ignore_errors=True)
    OUT.mkdir()
    cells: dict[str, Rows] = {}
    write_plain_tables(cells)
    write_typed_tables(cells)
    write_whole_rows()
    write_datasets(cells)
    write_workbooks(cells)
    lines = [f" {json.dumps(name)}: {json.dumps(rows, ensure_ascii=False)}" for name, rows in cells.items()]
    (OUT / "cells.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
