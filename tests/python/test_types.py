"""The package's types describe the commands' flags and the native module, and mypy uses them."""

import subprocess
import sys
from pathlib import Path

import pytest

import fulmen
from fulmen import _native

RIGHT_SCRIPT = """
from pathlib import Path

import polars

import fulmen

questions = {"late": {"type": "noul", "instructions": "Is it late?"}}
frame = polars.DataFrame({"text": ["Late."], "late": [True]})
try:
    steps: int = fulmen.train(model="base", data=frame, questions=questions, out=Path("tuned"), epochs=2)["steps"]
    fulmen.calibrate(model="tuned", data=[{"text": "Late.", "late": True}], apply="tuned", automate=0.95)
    fulmen.evaluate(model="base", also_models=["tuned"], data="test.csv", report=False)
    fulmen.export(model="tuned", to=["Q8_0", "FP8"], out="release")
except fulmen.Error as error:
    print(error.result)
model = fulmen.Model("release", device="cpu", orders="auto")
yes: float = model.decide("Late.", questions)["answers"]["late"]["noul"]
count: int = len(model.predict(frame, skip_bad=True))
"""

WRONG_LINES = [
    'fulmen.train(model="base", epochs="two")',
    'fulmen.train(model="base", epoch=2)',
    'fulmen.train(model="base", method="lroa")',
    'fulmen.Model("base").predict(3)',
    'text: str = fulmen.Model("base").decide("Late.", {})',
]


@pytest.mark.parametrize(
    ("function", "keywords"),
    [
        ("train", fulmen.TrainSettings.__optional_keys__),
        ("calibrate", fulmen.CalibrateSettings.__optional_keys__),
        ("evaluate", fulmen.EvaluateSettings.__optional_keys__),
        ("export", fulmen.ExportSettings.__optional_keys__),
        ("open", fulmen.ModelSettings.__optional_keys__ | {"model"}),
        ("predict", fulmen.RowSettings.__optional_keys__),
    ],
)
def test_the_typed_keywords_are_the_commands_flags(function, keywords):
    assert set(keywords) == set(_native.setting_names(function))


def run_module(*arguments):
    return subprocess.run([sys.executable, "-m", *arguments], capture_output=True, text=True)


def test_mypy_accepts_a_right_script_and_rejects_each_wrong_line():
    Path("right.py").write_text(RIGHT_SCRIPT)
    Path("wrong.py").write_text("\n".join(["import fulmen", *WRONG_LINES]))
    report = run_module("mypy", "--strict", "right.py", "wrong.py").stdout
    places = {line.split(": error:")[0] for line in report.splitlines() if ": error:" in line}
    assert places == {f"wrong.py:{index + 2}" for index in range(len(WRONG_LINES))}, report


def test_the_stub_declares_what_the_native_module_has():
    Path("mypy.ini").write_text("[mypy]\nignore_missing_imports = True\n")
    finished = run_module("mypy.stubtest", "--mypy-config-file", "mypy.ini", "fulmen._native")
    assert finished.returncode == 0, finished.stdout
