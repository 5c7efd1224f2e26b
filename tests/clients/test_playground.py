"""Tests the playground page in Chromium, which must be on PATH."""

import base64
import json
import os
import shutil
import subprocess
import sys

import pytest
from conftest import FULMEN, KEY, MODEL, PHOTO
from playwright.sync_api import expect, sync_playwright

MARKUP = "<img src=x onerror=window.hit=1><b>bold</b></pre>"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        path = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.fail("install chromium")
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="module")
def url(serve):
    # These flags add a second option order and a re-read, which the page must merge as the server does.
    second_reads = ["--orders", "2", "--reread-below", "1", "--reread-combine", "weighted", "--noul-floor", "0.6"]
    return serve("--adapter", f"tuned={MODEL}/adapter", *second_reads)


@pytest.fixture
def page(browser):
    """Yields a new page. A script error, a CSP violation or a request to another host fails the test."""
    page = browser.new_page()
    faults = []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    page.on("request", lambda sent: sent.url.startswith(("http://127.0.0.1:", "data:")) or faults.append(sent.url))
    yield page
    page.close()
    assert not faults


def visit(page, url):
    """Opens the playground and waits until it has listed the models."""
    page.goto(url)
    expect(page.get_by_label("Model A")).to_be_visible()


def ask(page):
    """Submits the form, waits for the answers to appear, and returns the server's response."""
    with page.expect_response("**/v1/systemone") as answered:
        page.keyboard.press("Control+Enter")
    expect(page.locator("#status")).to_contain_text("tokens in")
    return answered.value


def card(page, name):
    """Locates the answer card of the question `name`."""
    return page.locator("#answers").get_by_role("group", name=name, exact=True)


def shown_probabilities(page, name, side=0):
    """Returns the probabilities that a question's card shows for side A (0) or side B (1)."""
    return [float(text[:-1]) / 100 for text in card(page, name).locator(f".side-{side} .percent").all_inner_texts()]


def assert_shows(page, answers, side=0):
    """Asserts that the page shows the probabilities of the three answers, up to its rounding."""
    assert len(answers) == 3
    for name, answer in answers.items():
        want = [answer["noul"], 1 - answer["noul"]] if "noul" in answer else list(answer["probabilities"].values())
        assert shown_probabilities(page, name, side) == pytest.approx(want, abs=6e-4)


def run_snippet(page, language):
    """Runs the page's curl or Python snippet, and returns the answers that it prints."""
    page.get_by_role("button", name=f"Copy as {language}").click()
    command = ["bash"] if language == "curl" else [sys.executable]
    variables = os.environ | {"FULMEN_API_KEY": KEY, "no_proxy": "*"}
    text = page.locator("#snippet").text_content()
    assert KEY not in text
    printed = json.loads(subprocess.check_output(command, input=text.encode(), env=variables))
    return printed["answers"] if language == "curl" else printed


def evaluate_download(page):
    """Downloads the marked rows, and returns their text and the scores that `fulmen eval` gives them."""
    with page.expect_download() as download:
        page.locator("#download").click()
    path = download.value.path()
    scores = subprocess.check_output([FULMEN, "eval", "--model", MODEL, "--data", path, "--json"])
    return path.read_text(), json.loads(scores)


def test_ask_move_mark_and_download(page, url):
    visit(page, url)
    served = ask(page).json()["answers"]
    assert_shows(page, served)

    sent = []
    page.on("request", lambda request: sent.append(request.url))
    before = shown_probabilities(page, "team")
    page.get_by_label("Choice temperature").fill("0.5")
    page.get_by_label("Score temperature").press("ArrowLeft")
    page.get_by_label("Yes/no floor").fill("0.97")
    assert shown_probabilities(page, "team") != before and max(shown_probabilities(page, "refund")) >= 0.97 and not sent
    for language in ("curl", "Python"):
        assert_shows(page, run_snippet(page, language))
    page.get_by_role("button", name="Use the served values").click()
    assert_shows(page, served)

    for name, option in (("team", "shipping"), ("refund", "no"), ("mood", "pleased")):
        card(page, name).get_by_label(f"{option} is right").press("Space")
    page.get_by_label("Record").fill("Another record.")
    ask(page)
    for name, option in (("refund", "yes"), ("team", "billing")):
        card(page, name).get_by_label(f"{option} is right").check()
    card(page, "team").get_by_role("button", name="Unmark").click()
    text, scores = evaluate_download(page)
    labels = [json.loads(line)["labels"] for line in text.splitlines()]
    assert labels == [{"team": "shipping", "refund": False, "mood": {"index": 2}}, {"refund": True}]
    assert {kind: type_scores["count"] for kind, type_scores in scores["by_type"].items()} == {
        "choice": 1,
        "noul": 2,
        "score": 1,
    }


def test_markup_stays_text_and_json_keeps_its_order_and_digits(page, url):
    visit(page, url)
    record = f'{{"9": {json.dumps(MARKUP)}, "1": 12345678901234567890123}}'
    page.get_by_label("Record").fill(record)
    page.get_by_label("Edit as JSON").check()
    criteria = {"2": MARKUP, MARKUP: None, "__proto__": None, "1": None}
    page.get_by_label("Questions as JSON").fill(json.dumps({MARKUP: {"instructions": MARKUP, "criteria": criteria}}))
    page.get_by_label("Edit as JSON").uncheck()
    assert [field.input_value() for field in page.get_by_label("Option", exact=True).all()] == list(criteria)
    ask(page)
    assert card(page, MARKUP).locator("label").all_inner_texts() == list(criteria)
    page.get_by_text("Prompt, tokens and logits").click()
    expect(card(page, MARKUP).locator("pre").first).to_contain_text(f'{{"9":"{MARKUP}","1":12345678901234567890123}}')
    assert page.locator("#result img, #answers fieldset b").count() == 0 and page.evaluate("window.hit") is None
    card(page, MARKUP).get_by_label(f"{MARKUP} is right").check()
    assert record in evaluate_download(page)[0]

    page.get_by_label("Edit as JSON").check()
    page.get_by_label("Questions as JSON").fill('{"q": {"type": "noul", "threshold": 0.9}}')
    page.get_by_label("Edit as JSON").click()
    expect(page.get_by_role("alert")).to_contain_text("stays JSON")
    page.get_by_label("Questions as JSON").fill('{"q": {"type": "<b>"}}')
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("alert")).to_contain_text("<b>")


@pytest.mark.parametrize(("model", "mode"), [("tuned", ""), ("qwen3_5", "bidirectional")])
def test_two_adapters_or_two_modes_side_by_side(page, url, model, mode):
    visit(page, url)
    body = json.loads(ask(page).request.post_data) | {"model": model, "attention_mode": mode or "causal"}
    page.get_by_label("Compare two").check()
    page.get_by_label("Model B").select_option(model)
    page.get_by_label("Mode B").select_option(mode)
    ask(page)
    assert_shows(page, page.request.post(f"{url}/v1/systemone", data=body).json()["answers"], side=1)
    assert shown_probabilities(page, "team", 0) != shown_probabilities(page, "team", 1)


def test_a_dropped_image_gets_its_box_on_a_phone(page, url):
    page.set_viewport_size({"width": 360, "height": 740})
    visit(page, url)
    drop = """data => {
        const dataTransfer = new DataTransfer(), bytes = Uint8Array.from(atob(data), c => c.charCodeAt(0));
        dataTransfer.items.add(new File([bytes], "a.png", {type: "image/png"}));
        document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
    }"""
    page.evaluate(drop, base64.b64encode(PHOTO.read_bytes()).decode())
    expect(page.locator("#images img")).to_be_visible()
    page.get_by_role("button", name="Add a question").click()
    page.keyboard.press("Tab")
    page.keyboard.press("End")
    page.get_by_label("What to find").fill("the red part")
    answer = ask(page).json()["answers"]["q4"]
    image, frame = (card(page, "q4").locator(part).bounding_box() for part in ("img", ".box"))
    corner = [(frame[axis] - image[axis]) / image[side] for axis, side in (("x", "width"), ("y", "height"))]
    assert corner == pytest.approx([answer["box"]["left"], answer["box"]["top"]], abs=0.01)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    card(page, "q4").get_by_label("this box is right").check()
    assert evaluate_download(page)[1]["boxes"]["mean_iou"] == pytest.approx(1)


def test_a_key_is_asked_for(page, serve):
    visit(page, serve("--api-key", KEY))
    expect(page.get_by_role("alert")).to_contain_text("needs its API key")
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("alert")).to_contain_text("refuses this API key")
    page.get_by_label("API key").fill(KEY)
    ask(page)
    for language in ("curl", "Python"):
        assert_shows(page, run_snippet(page, language))
