"""Tests how the HTML reports look in the browser of the playground's tests. The Rust tests check what they say."""

import json
import shutil
import subprocess

import pytest
from conftest import FULMEN, ROOT

pytest_plugins = ["playground_fixtures"]

FIXTURES = ROOT / "tests/fixtures"
PHONE = {"width": 390, "height": 844}
DESKTOP = {"width": 1280, "height": 800}
# Users' names can be long, and need not have a place to break.
LONG_NAME = "customer_support_ticket_routing_department_second_revision"
WITH_VERDICTS = ["calibration", "comparison", "evaluation"]
REPORTS = [*WITH_VERDICTS, "several", "training"]
MARKUP_NAME = "<i>sharp.jsonl"

# Lists the text that reaches past the screen's edge, or that a scrolling box has hidden.
HIDDEN_TEXT = """() => {
  const width = document.documentElement.clientWidth;
  const hidden = [];
  for (const element of document.querySelectorAll("h1, h2, p, li, dd, th, td, .badge, svg")) {
    const box = element.getBoundingClientRect();
    const limit = element.closest(".scroll")?.getBoundingClientRect().right ?? width;
    const spills = element.matches("td, th") && element.scrollWidth > element.clientWidth + 1;
    if (box.left < 0 || box.right > limit + 1 || spills) hidden.push(element.textContent.trim());
  }
  return hidden;
}"""

# Lists the short words that are broken over two lines. Only a long name may have to be.
BROKEN_WORDS = """() => {
  const broken = [];
  const texts = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
  for (let text; (text = texts.nextNode()); ) {
    for (const word of text.data.matchAll(/(?<!\\S)[\\w.]{2,11}(?!\\S)/g)) {
      const range = document.createRange();
      range.setStart(text, word.index);
      range.setEnd(text, word.index + word[0].length);
      const tops = [...range.getClientRects()].filter(box => box.width > 0).map(box => box.top);
      if (!text.parentElement.closest("svg") && new Set(tops).size > 1) broken.push(word[0]);
    }
  }
  return broken;
}"""

# Lists each cell's column heading, and the label that is drawn in the cell itself.
CELL_LABELS = """() => [...document.querySelectorAll(".cards td[data-label]:not(:empty)")].map(cell => [
  cell.closest("table").tHead.rows[0].cells[cell.cellIndex].textContent,
  getComputedStyle(cell, "::before").content.replace("attr(data-label)", `"${cell.dataset.label}"`),
])"""

# For each chart, lists the colours of its lines, and those of the entries in its legend.
CHART_COLOURS = """() => [...document.querySelectorAll("figure")].map(figure => [
  [...figure.querySelectorAll("polyline")].map(line => {
    const style = getComputedStyle(line);
    return style.stroke == "none" ? style.fill : style.stroke;
  }),
  [...figure.querySelectorAll(".legend li")].map(entry => getComputedStyle(entry, "::before").borderTopColor),
])"""

# Lists each distinct pair of a text's colour and the colour behind it.
TEXT_COLOURS = """() => {
  const pairs = new Set();
  for (const element of document.querySelectorAll("h1, p, li, dd, th, td, .badge, svg text")) {
    let behind = element;
    while (getComputedStyle(behind).backgroundColor == "rgba(0, 0, 0, 0)") behind = behind.parentElement;
    const style = getComputedStyle(element);
    pairs.add([element.matches("text") ? style.fill : style.color, getComputedStyle(behind).backgroundColor].join("|"));
  }
  return [...pairs].map(pair => pair.split("|").map(colour => colour.match(/\\d+/g).map(Number)));
}"""


@pytest.fixture(scope="module")
def reports(home, tmp_path_factory):
    """Writes one report of each kind, with every table that it can have. Returns their URLs by name."""
    folder = tmp_path_factory.mktemp("reports")

    def fulmen(line):
        subprocess.run([FULMEN, *line.split()], cwd=folder, check=True, stdout=subprocess.DEVNULL)

    header, *reads = map(json.loads, (FIXTURES / "reads.jsonl").read_text().splitlines())
    header["model"] = f"acme/{LONG_NAME}"
    header["levels"] = {LONG_NAME: ["low", "high", "so urgent that someone must be woken up"]}
    for index, read in enumerate(reads):
        read["family"] = ["billing", LONG_NAME][index % 2]
        if read["type"] == "score":
            # All scores become one question, whose logits have a bias for the fit to undo.
            gold = index % 3
            logits = [4, 0, 0]
            logits[gold if index % 7 else 0] += 2
            read.update(question=LONG_NAME, options=["0", "1", "2"], logits=logits, gold=gold, target=None)
    (folder / "reads.jsonl").write_text("".join(json.dumps(line) + "\n" for line in [header, *reads]))
    shutil.copytree(FIXTURES / "llama", folder / "model")
    row = {"state": "late", "questions": {"late": {"type": "noul"}}, "labels": {"late": True}}
    (folder / "rows.jsonl").write_text(json.dumps(row))

    fit = "calibrate --reads reads.jsonl --policy board --per-question --automate 0.6"
    fulmen(f"{fit} --out new.json --apply model --dry-run --report calibration.html")
    fulmen("eval --reads reads.jsonl --calibration new.json --report evaluation.html")
    fulmen("eval --reads reads.jsonl --calibration new.json --against reads.jsonl --report comparison.html")
    for name, temperature in [(MARKUP_NAME, 0.1), (f"{LONG_NAME}.jsonl", 2)]:
        causal = dict.fromkeys(["choice", "noul", "score"], temperature)
        header["calibration"] = {"causal": causal}
        header["count"] = 250
        (folder / name).write_text("".join(json.dumps(line) + "\n" for line in [header, *reads[:250]]))
    fulmen(f"eval --reads reads.jsonl --also-reads {MARKUP_NAME} {LONG_NAME}.jsonl --report several.html")
    fulmen("train --model model --data rows.jsonl --validation rows.jsonl --method label-rows --out adapter")
    shutil.copy(folder / "adapter/training.html", folder)
    for name in WITH_VERDICTS:
        text = (folder / f"{name}.html").read_text()
        assert 'id="questions"' in text and 'id="thresholds"' in text, name
    return {name: (folder / f"{name}.html").as_uri() for name in REPORTS}


@pytest.fixture(scope="module")
def show(browser, reports):
    """Yields a function that opens a report, and returns the page. All tests share that page, as none changes it."""
    page = browser.new_page()

    def open_report(name, size, scheme="light"):
        page.set_viewport_size(size)
        page.emulate_media(color_scheme=scheme)
        page.goto(reports[name])
        return page

    yield open_report
    page.close()


@pytest.mark.parametrize("size", [PHONE, DESKTOP], ids=["phone", "desktop"])
@pytest.mark.parametrize("name", REPORTS)
def test_everything_is_legible_without_scrolling_sideways(show, name, size):
    page = show(name, size)
    assert page.evaluate(HIDDEN_TEXT) == []
    assert page.evaluate(BROKEN_WORDS) == []
    assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]


@pytest.mark.parametrize("name", ["calibration", "comparison"])
def test_a_phones_first_screen_has_the_result_and_a_verdict(show, name):
    page = show(name, PHONE)
    for selector in [".lead", ".verdict .badge"]:
        bottom = page.evaluate("selector => document.querySelector(selector).getBoundingClientRect().bottom", selector)
        assert 0 < bottom <= PHONE["height"], selector


@pytest.mark.parametrize("size", [PHONE, DESKTOP], ids=["phone", "desktop"])
def test_several_models_share_one_table_in_which_names_stay_text(show, size):
    page = show("several", size)
    names = page.locator("#scores tbody th").all_inner_texts()
    assert names == ["A: reads.jsonl", f"B: {MARKUP_NAME}", f"C: {LONG_NAME}.jsonl"]
    assert page.locator("i").count() == 0
    first, sharp, _ = page.locator("#scores td[data-label=NLL]").all()
    assert first.locator(".badge").count() == 0
    assert sharp.locator(".badge").inner_text() == "worse"


@pytest.mark.parametrize("name", [*WITH_VERDICTS, "several"])
def test_on_a_phone_each_number_has_its_columns_name(show, name):
    labels = show(name, PHONE).evaluate(CELL_LABELS)
    assert labels
    assert [label for _, label in labels] == [f'"{heading}"' for heading, _ in labels]


@pytest.mark.parametrize("name", REPORTS)
def test_each_line_has_the_colour_of_its_legend(show, name):
    charts = show(name, DESKTOP).evaluate(CHART_COLOURS)
    assert charts
    for lines, legend in charts:
        assert lines == legend


def luminance(colour):
    """The relative luminance of an sRGB colour, as WCAG defines it."""
    linear = [value / 12.92 if value <= 0.04045 else ((value + 0.055) / 1.055) ** 2.4 for value in colour]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("name", ["calibration", "comparison", "several"])
def test_text_has_wcags_contrast_in_both_schemes(show, name, scheme):
    pairs = show(name, PHONE, scheme).evaluate(TEXT_COLOURS)
    luminances = [[luminance([value / 255 for value in colour]) for colour in pair] for pair in pairs]
    # The first pair is that of the title.
    title, paper = luminances[0]
    assert (paper < title) == (scheme == "dark")
    for pair in luminances:
        assert (max(pair) + 0.05) / (min(pair) + 0.05) >= 4.5
