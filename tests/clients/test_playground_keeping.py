"""Tests that the playground keeps its user's work, and that its controls say what it sends."""

import base64
import contextlib
import json
import random
import subprocess

from conftest import FULMEN, KEY, MODEL, PHOTO
from playwright.sync_api import Error, expect

pytest_plugins = ["playground_fixtures"]

TEXT_ONLY_MODEL = MODEL.parent / "llama"

# Stands in for a full disk, until `window.isFull` is false.
REFUSE_IMAGES = """
    window.isFull = true;
    const put = IDBObjectStore.prototype.put;
    IDBObjectStore.prototype.put = function (value, key) {
        if (window.isFull && JSON.stringify(value).includes("data:image")) {
            throw new DOMException("", "QuotaExceededError");
        }
        return put.call(this, value, key);
    };
"""


def warns_before_leaving(tab):
    return tab.page.evaluate("!dispatchEvent(new Event('beforeunload', {cancelable: true}))")


def wait_for_stored_marks(tab):
    tab.page.wait_for_function("() => dispatchEvent(new Event('beforeunload', {cancelable: true}))")


def test_a_reload_keeps_everything(tab):
    tab.record.fill('{"note": "Mine."}')
    tab.add_images(PHOTO)
    tab.question(1).get_by_label("Instructions").fill("Who is it for?")
    tab.button("Remove question 3").click()
    tab.page.get_by_label("Model A").select_option("tuned")
    tab.ask()
    tab.page.get_by_label("Image temperature").fill("0.5")
    tab.wait_for_answers()
    tab.mark("team", "product")
    body, rows = tab.copied_body(), tab.downloaded_rows()
    assert rows[0]["images"] == [f"data:image/png;base64,{base64.b64encode(PHOTO.read_bytes()).decode()}"]
    tab.wait_until_saved()

    tab.reload()
    expect(tab.record).to_have_value('{"note": "Mine."}')
    expect(tab.page.locator("#images img")).to_have_count(1)
    expect(tab.page.get_by_label("Image temperature")).to_have_value("0.5")
    assert tab.values("Id") == ["team", "refund"]
    assert tab.downloaded_rows() == rows
    tab.ask()
    assert tab.copied_body() == body
    expect(tab.card("team").get_by_label("product is right")).to_be_checked()

    tab.as_json.check()
    tab.json.fill('{"unfinished": ')
    tab.button("Remove all").click()
    wait_for_stored_marks(tab)
    tab.reload()
    expect(tab.json).to_have_value('{"unfinished": ')
    expect(tab.page.locator("#download")).to_have_text("Download 0 marked rows")


def test_an_image_too_large_for_local_storage_is_kept(tab, tmp_path):
    large = tmp_path / "large.png"
    large.write_bytes(PHOTO.read_bytes() + random.Random(0).randbytes(6 << 20))
    tab.add_images(large)
    tab.wait_until_saved()
    tab.reload()
    assert tab.page.locator("#images img").evaluate("image => image.src.length") > 8 << 20


def test_two_tabs_keep_their_own_drafts_and_share_their_marks(tab, open_tab, usual_server):
    tab.record.fill("First tab.")
    tab.add_images(PHOTO)
    tab.wait_until_saved()
    other = open_tab(usual_server)
    expect(other.record).to_have_value("First tab.")
    other.record.fill("Second tab.")
    for each, option in ((other, "shipping"), (tab, "billing")):
        each.page.bring_to_front()
        each.ask()
        each.mark("team", option)
    for each, record in ((other, "Second tab."), (tab, "First tab.")):
        each.page.bring_to_front()
        expect(each.page.locator("#download")).to_have_text("Download 2 marked rows")
        each.reload()
        expect(each.record).to_have_value(record)
        expect(each.page.locator("#images img")).to_have_count(1)
    rows = [(row["state"], row["labels"]["team"]) for row in tab.downloaded_rows()]
    assert rows == [("Second tab.", "shipping"), ("First tab.", "billing")]

    # The draft of a closed tab can be opened in another one.
    other.page.close()
    tab.page.get_by_text("Other drafts (1)").click()
    tab.button("Second tab.").click()
    expect(tab.record).to_have_value("Second tab.")
    tab.button("Remove the draft First tab.").click()
    expect(tab.page.get_by_text("Other drafts")).to_be_hidden()


def test_a_full_storage_is_reported_and_loses_only_what_it_says(tab):
    tab.page.evaluate(f"() => {{ {REFUSE_IMAGES} }}")
    tab.add_images(PHOTO)
    tab.record.fill("This text fits.")
    tab.assert_error_beside(tab.page.locator("#saved"), "would lose the new images: the browser's storage is full")
    assert warns_before_leaving(tab)

    tab.submit()
    tab.mark("team", "billing")
    expect(tab.card("team").get_by_role("alert")).to_contain_text("would lose your latest marks")
    assert len(tab.downloaded_rows()[0]["images"]) == 1
    tab.page.evaluate("window.isFull = false")
    tab.mark("refund", "no")
    expect(tab.errors).to_have_count(1)

    tab.reload()
    expect(tab.record).to_have_value("This text fits.")
    expect(tab.page.locator("#images")).to_contain_text("missing")
    assert [row["labels"] for row in tab.downloaded_rows()] == [{"team": "billing", "refund": False}]


def test_the_page_works_without_storage_and_says_so(profile, open_tab, usual_server):
    profile.add_init_script("IDBFactory.prototype.open = () => { throw new DOMException('', 'SecurityError'); }")
    tab = open_tab(usual_server)
    expect(tab.page.locator("#ask-bar")).to_contain_text("A reload would lose your edits")
    tab.submit()
    tab.mark("team", "billing")
    assert [row["labels"] for row in tab.downloaded_rows()] == [{"team": "billing"}]
    assert warns_before_leaving(tab)


def test_the_page_starts_from_the_models_own_questions(open_tab, start_server, tmp_path):
    questions = {"size": {"type": "choice", "instructions": "Which size?", "criteria": {"10": "ten", "9": None}}}
    (tmp_path / "questions.json").write_text(json.dumps({"state": ["subject"], "questions": questions}))
    (tmp_path / "rows.csv").write_text("subject,size\nBoots,10\nSocks,9\n")
    train = [FULMEN, "train", "--model", MODEL, "--data", "rows.csv", "--questions", "questions.json", "--out", "tuned"]
    subprocess.run([*train, "--epochs", "1", "--rank", "2"], cwd=tmp_path, check=True)

    # The questions need the key.
    tab = open_tab(start_server("--api-key", KEY, model=tmp_path / "tuned"))
    tab.page.get_by_label("API key").fill(KEY)
    tab.button("Use").click()
    expect(tab.question(1).get_by_label("Id")).to_have_value("size")
    expect(tab.page.locator("#columns")).to_contain_text("subject")
    tab.ask()
    assert json.dumps(tab.copied_body()["questions"]) == json.dumps(questions)

    # Edited questions are replaced only on request, and then stay behind in a draft.
    tab.record.fill("With my question.")
    tab.question(1).get_by_label("Id").fill("mine")
    tab.ask()
    expect(tab.card("mine")).to_be_visible()
    tab.button("Use the model's own").click()
    expect(tab.question(1).get_by_label("Id")).to_have_value("size")
    tab.page.get_by_text("Other drafts (1)").click()
    tab.button("With my question.").click()
    expect(tab.question(1).get_by_label("Id")).to_have_value("mine")

    tab.button("New draft").click()
    expect(tab.question(1).get_by_label("Id")).to_have_value("size")
    expect(tab.page.get_by_text("Other drafts (2)")).to_be_visible()


def assert_sends_what_it_shows(tab, server):
    """Asks, and compares the bars with the server's answers to a request that is built from the controls."""
    tab.ask()
    letters = "AB" if tab.page.get_by_label("Compare two").is_checked() else "A"
    expect(tab.page.locator("#sides select")).to_have_count(2 * len(letters))
    for side, letter in enumerate(letters):
        body = {
            "state": tab.record.input_value(),
            "questions": json.loads(tab.json.input_value()),
            "model": tab.page.get_by_label(f"Model {letter}").input_value(),
            "attention_mode": tab.page.get_by_label(f"Mode {letter}").input_value() or None,
        }
        tab.assert_shows(server.answers(body), side)


def test_the_controls_match_what_is_sent_after_back(tab, usual_server):
    tab.record.fill("Before leaving.")
    tab.set_questions({"mine": {"criteria": {"a": None, "b": None}}})
    tab.page.get_by_label("Compare two").check()
    tab.page.get_by_label("Mode B").select_option("bidirectional")
    tab.wait_until_saved()
    tab.page.goto("data:text/plain,Elsewhere")
    # The page may be gone before the script has returned.
    with contextlib.suppress(Error):
        tab.page.evaluate("history.back()")

    expect(tab.record).to_have_value("Before leaving.")
    expect(tab.as_json).to_be_checked()
    expect(tab.json).to_be_visible()
    expect(tab.page.get_by_label("Mode B")).to_have_value("bidirectional")
    tab.record.click()
    assert_sends_what_it_shows(tab, usual_server)


def test_the_controls_match_what_is_sent_after_a_restart_with_another_model(open_tab, start_server):
    server = start_server("--adapter", f"tuned={MODEL}/adapter")
    tab = open_tab(server)
    tab.as_json.check()
    tab.add_images(PHOTO)
    tab.page.get_by_label("Model A").select_option("tuned")
    tab.page.get_by_label("Mode A").select_option("bidirectional")
    tab.page.get_by_label("Compare two").check()
    tab.ask()

    server.stop()
    tab.come_back()
    expect(tab.page.locator("header")).to_contain_text("The server does not answer")
    server.start(model=TEXT_ONLY_MODEL)
    expect(tab.page.get_by_label("Model A")).to_have_value("llama")
    expect(tab.page.locator("#unserved")).to_contain_text("tuned is not served now")
    expect(tab.page.get_by_text("These answers are old")).to_be_visible()
    tab.submit()
    tab.assert_error_beside(tab.button("Remove [image 1]"), "reads text only")
    tab.button("Remove [image 1]").click()
    assert_sends_what_it_shows(tab, server)

    # This time the page hears of the restart only when it asks.
    server.stop()
    server.start()
    assert_sends_what_it_shows(tab, server)
    expect(tab.page.get_by_label("Mode B")).to_be_visible()
