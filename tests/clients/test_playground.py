"""Tests that the playground shows the server's answers, and turns marks into the right rows."""

import base64
import json

import pytest
from conftest import KEY, PHOTO
from playwright.sync_api import expect

pytest_plugins = ["playground_fixtures"]

MARKUP = "<img src=x onerror=window.hit=1><b>bold</b></pre>"
IMAGES = PHOTO.parent
PHONE = {"width": 390, "height": 664}
FIND_IT = {"type": "box", "instructions": "the red part"}


def move(tab, slider, position):
    tab.page.get_by_label(slider).fill(position)
    tab.wait_for_answers()


def test_ask_move_mark_and_download(tab):
    tab.ask()
    served = tab.run_snippet()
    tab.assert_shows(served)

    move(tab, "Choice temperature", "0.5")
    tab.page.get_by_label("Score temperature").press("ArrowLeft")
    move(tab, "Yes/no floor", "0.97")
    assert tab.copied_body()["kwargs"] == {"temperature": {"choice": 4.47, "score": 0.97}, "noul_floor": 0.97}
    for button in ("Copy as curl", "Copy as Python"):
        tab.assert_shows(tab.run_snippet(button))
    tab.button("Use the served values").click()
    tab.wait_for_answers()
    tab.assert_shows(served)

    for name, option in (("team", "shipping"), ("refund", "no"), ("mood", "pleased")):
        tab.card(name).get_by_label(f"{option} is right").press("Space")
    tab.record.fill("Another record.")
    tab.ask()
    tab.mark("refund", "yes")
    tab.mark("team", "billing")
    tab.card("team").get_by_role("button", name="Unmark").click()
    labels = [row["labels"] for row in tab.downloaded_rows()]
    assert labels == [{"team": "shipping", "refund": False, "mood": {"index": 2}}, {"refund": True}]
    counts = {kind: scores["count"] for kind, scores in tab.evaluate_download()["by_type"].items()}
    assert counts == {"choice": 1, "noul": 2, "score": 1}


def test_markup_stays_text_and_json_keeps_its_order_and_digits(tab):
    record = f'{{"9": {json.dumps(MARKUP)}, "1": 12345678901234567890123}}'
    criteria = {"2": MARKUP, MARKUP: None, "__proto__": None, "1": None}
    tab.record.fill(record)
    tab.set_questions({MARKUP: {"instructions": MARKUP, "criteria": criteria}, "constructor": {"type": "noul"}})
    tab.as_json.uncheck()
    assert tab.values("Option") == list(criteria)
    tab.ask()
    tab.assert_shows(tab.run_snippet("Copy as Python"))
    card = tab.card(MARKUP)
    assert card.locator("label").all_inner_texts() == list(criteria)
    card.get_by_text("Prompt, tokens and logits").click()
    expect(card.locator("pre").first).to_contain_text(f'{{"9":"{MARKUP}","1":12345678901234567890123}}')
    tab.mark(MARKUP, MARKUP)
    assert record in tab.download().read_text()
    assert tab.page.locator("main img, fieldset b, li b").count() == 0
    assert tab.page.evaluate("window.hit") is None


def test_the_bars_equal_the_copied_request_when_a_slider_changes_the_second_reads(open_tab, start_server):
    tab = open_tab(start_server("--profile", "decision-index"))
    tab.ask()
    read_counts = set()
    for position in ("-1", "0.3"):
        move(tab, "Choice temperature", position)
        tab.assert_shows(tab.run_snippet())
        read_counts.add(tab.card("team").get_by_text(": prompt").count())
    assert read_counts == {1, 2}


@pytest.mark.parametrize(("model", "mode"), [("tuned", ""), ("qwen3_5", "bidirectional")])
def test_two_adapters_or_two_modes_side_by_side(tab, usual_server, model, mode):
    tab.ask()
    body = tab.copied_body() | {"model": model, "attention_mode": mode or "causal"}
    tab.page.get_by_label("Compare two").check()
    tab.page.get_by_label("Model B").select_option(model)
    tab.page.get_by_label("Mode B").select_option(mode)
    tab.ask()
    tab.assert_shows(usual_server.answers(body), side=1)
    assert tab.probabilities("team", 0) != tab.probabilities("team", 1)
    for side, letter in enumerate("AB"):
        tab.assert_shows(tab.run_snippet(f"Copy {letter} as curl"), side)


def test_a_threshold_decides_the_verdict(tab):
    tab.ask()
    # The floor moves the likelier side to 78%, and the threshold then lies beyond it.
    move(tab, "Yes/no temperature", "1")
    move(tab, "Yes/no floor", "0.78")
    leans_to_yes = tab.probabilities("refund") == [0.78, 0.22]
    expect(tab.card("refund").locator(".verdict")).to_have_text("yes" if leans_to_yes else "no")
    threshold = "0.9" if leans_to_yes else "0.1"
    tab.question(2).get_by_label("Threshold").fill(threshold)
    tab.question(1).get_by_label("Threshold").fill("0")
    tab.ask()
    decision = tab.run_snippet()["refund"]["decision"]
    assert decision != leans_to_yes
    expect(tab.card("refund").locator(".verdict")).to_have_text("yes" if decision else "no")
    expect(tab.card("refund")).to_contain_text(f"decision: {json.dumps(decision)} at threshold {threshold}")
    expect(tab.card("team")).to_contain_text("decision: true at threshold 0")

    tab.set_questions({"q": {"type": "noul", "threshold": 90}})
    tab.ask()
    expect(tab.card("q")).to_contain_text("The threshold was ignored")


def test_fits_by_question_and_automate_are_shown(open_tab, start_server, tmp_path):
    team = {"id": "team", "type": "choice", "options": ["billing", "product", "shipping"]}
    promise = {"attention_mode": "causal", "accuracy": 0.95, "threshold": 0.4, "tested_with": [2, 0, 9, 0]}
    values = {
        "choice": 1,
        "noul": 1,
        "score": 1,
        "questions": [{"question": team, "temperature": 2, "biases": {"product": 9}}],
        "thresholds": [promise | {"scope": {"question": team}}],
    }
    calibration = tmp_path / "calibration.json"
    calibration.write_text(json.dumps({"format": "fulmen-calibration", "version": 2, "causal": values}))
    tab = open_tab(start_server("--calibration", calibration))
    tab.ask()
    tab.assert_shows(tab.run_snippet())
    expect(tab.card("team")).to_contain_text("automate: true")
    expect(tab.card("team")).to_contain_text("Fit by question: temperature 2; biases billing 0, shipping 0, product +9")
    expect(tab.card("refund")).to_contain_text("automate: false")
    expect(tab.card("refund")).not_to_contain_text("Fit by question")

    # A threshold holds only at the temperature that was tested, and a fit only for its own options.
    move(tab, "Choice temperature", "0.5")
    tab.assert_shows(tab.run_snippet())
    expect(tab.card("team")).to_contain_text("automate: false")
    tab.question(1).get_by_label("Option", exact=True).first.fill("invoices")
    tab.ask()
    expect(tab.card("team")).not_to_contain_text("Fit by question")


def test_old_answers_say_so_and_take_no_mark(tab):
    old = tab.page.get_by_text("These answers are old")
    tab.record.fill("First.")
    tab.ask()
    tab.mark("team", "billing")
    for control in (tab.record, tab.page.get_by_label("Instructions").last):
        text = control.input_value()
        control.fill("Second.")
        expect(old).to_be_visible()
        expect(tab.card("team").get_by_label("shipping is right")).to_be_disabled()
        control.fill(text)
        expect(old).to_be_hidden()
    for change in (
        lambda: tab.add_images(PHOTO),
        lambda: tab.page.get_by_label("Model A").select_option("tuned"),
        lambda: tab.button("Remove [image 1]").click(),
        lambda: tab.record.fill("Second."),
    ):
        change()
        expect(old).to_be_visible()
        tab.button("Ask again").click()
        tab.wait_for_answers()
        expect(old).to_be_hidden()
    tab.mark("team", "shipping")
    rows = [(row["state"], row["labels"]) for row in tab.downloaded_rows()]
    assert rows == [("First.", {"team": "billing"}), ("Second.", {"team": "shipping"})]


def test_answers_arrive_old_if_the_record_was_edited_meanwhile(tab):
    edit_when_sent = """() => {
        const send = window.fetch;
        window.fetch = (route, options) => {
            if (options.method === "POST") {
                document.getElementById("record").value = "Typed meanwhile.";
                document.getElementById("record").dispatchEvent(new Event("input"));
            }
            return send(route, options);
        };
    }"""
    tab.page.evaluate(edit_when_sent)
    tab.ask()
    expect(tab.page.get_by_text("These answers are old")).to_be_visible()


def assert_picture_is(tab, question, file_name):
    """Asserts that a box is drawn on the upright pixels that Pillow gets from an image file."""
    want = json.loads((IMAGES / "reference.json").read_text())["decoded"][file_name]
    shrink = """async (image, [height, width]) => {
        await image.decode();
        const canvas = new OffscreenCanvas(width, height).getContext("2d");
        canvas.drawImage(image, 0, 0, width, height);
        return [...canvas.getImageData(0, 0, width, height).data].filter((_, index) => index % 4 < 3);
    }"""
    shown = tab.card(question).locator("img").evaluate(shrink, want["size"])
    errors = [abs(left - right) for left, right in zip(shown, bytes.fromhex(want["rgb"]), strict=True)]
    assert sum(errors) / len(errors) < 3, file_name


def test_a_box_is_drawn_on_the_upright_picture_that_the_model_saw(tab):
    # Plain base64 is an image too, and Chromium does not turn a WebP file by its EXIF orientation.
    in_record = {"a": "turned-5.webp", "b": "turned-8.png", "c": "alpha.png"}
    record = {key: base64.b64encode((IMAGES / name).read_bytes()).decode() for key, name in in_record.items()}
    tab.add_images(IMAGES / "grey.png")
    tab.record.fill(json.dumps(record))
    questions = {key: {"type": "box", "instructions": f"the red part in `{key}`"} for key in in_record}
    tab.set_questions(questions | {"first": FIND_IT})
    tab.ask()
    for question, file_name in (in_record | {"first": "grey.png"}).items():
        assert_picture_is(tab, question, file_name)


def test_removing_an_image_repoints_no_placeholder(tab):
    tab.add_images(IMAGES / "colour.png", IMAGES / "grey.png", IMAGES / "turned-3.jpg")
    tab.record.fill("Compare [image 3] with [image 2].")
    tab.set_questions({"q": {"type": "box", "instructions": "the red part of [image 2]"}})
    tab.as_json.uncheck()
    tab.button("Remove [image 1]").click()
    expect(tab.record).to_have_value("Compare [image 2] with [image 1].")
    tab.ask()
    assert_picture_is(tab, "q", "grey.png")

    # The question's own image leaves a gap, into which the next image goes.
    tab.button("Remove [image 1]").click()
    tab.submit()
    tab.assert_error_beside(tab.button("Add images"), "[image 1] is missing")
    tab.button("Remove [image 1]").click()
    tab.assert_error_beside(tab.button("Add images"), "refers to [image 1]")
    tab.add_images(IMAGES / "turned-6.jpg")
    tab.ask()
    assert_picture_is(tab, "q", "turned-6.jpg")

    tab.page.get_by_label("What to find").fill("the red part of [image 3]")
    tab.ask()
    expect(tab.card("q")).to_contain_text("This request has no [image 3].")


def test_a_dropped_image_gets_its_box_on_a_phone(tab):
    tab.page.set_viewport_size(PHONE)
    drop = """data => {
        const bytes = Uint8Array.from(atob(data), character => character.charCodeAt(0));
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([bytes], "a.png", {type: "image/png"}));
        document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
    }"""
    tab.page.evaluate(drop, base64.b64encode(PHOTO.read_bytes()).decode())
    expect(tab.page.locator("#images img")).to_be_visible()
    tab.button("Add a question").click()
    tab.page.keyboard.press("Tab")
    tab.page.keyboard.press("End")
    tab.page.get_by_label("What to find").fill("the red part")
    tab.ask()
    box = tab.run_snippet()["q4"]["box"]
    image, frame = (tab.card("q4").locator(part).bounding_box() for part in ("img", ".box"))
    corner = [(frame[axis] - image[axis]) / image[side] for axis, side in (("x", "width"), ("y", "height"))]
    assert corner == pytest.approx([box["left"], box["top"]], abs=0.01)
    assert tab.page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    tab.mark("q4", "this box")
    assert tab.evaluate_download()["boxes"]["mean_iou"] == pytest.approx(1)


@pytest.mark.parametrize("compares", [False, True])
def test_a_phone_shows_the_sliders_with_the_first_answer(tab, compares):
    tab.page.set_viewport_size(PHONE)
    tab.assert_in_view(tab.button("Ask"))
    tab.page.get_by_label("Compare two").set_checked(compares)
    tab.button("Ask").click()
    tab.wait_for_answers()
    sliders = tab.page.get_by_role("slider").all()
    assert len(sliders) == 4
    for slider in sliders:
        tab.assert_in_view(slider)
        size = slider.bounding_box()
        assert size["width"] >= 150 and size["height"] >= 24
    assert tab.card("team").locator(".track").first.bounding_box()["width"] >= 70

    before = tab.probabilities("team")
    # A slider must stay under the finger while the status above it changes.
    heading = tab.page.locator("#result > .heading")
    height = heading.bounding_box()["height"]
    tab.page.locator("#status").evaluate("node => node.textContent = 'Reading…'")
    assert heading.bounding_box()["height"] == height
    corner = sliders[0].bounding_box()
    tab.page.mouse.click(corner["x"] + 130, corner["y"] + 12)
    tab.wait_for_answers()
    assert tab.probabilities("team") != before
    tab.assert_in_view(tab.card("team"))
    assert tab.page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_a_key_is_asked_for_and_never_stored(open_tab, start_server):
    tab = open_tab(start_server("--api-key", KEY))
    field = tab.page.get_by_label("API key")
    tab.assert_error_beside(field, "needs its API key")
    tab.page.keyboard.type("wrong\n")
    tab.assert_error_beside(field, "refuses this API key")
    tab.button("Add a question").click()
    tab.button("Ask").click()
    expect(field).to_be_in_viewport()
    tab.assert_error_beside(field, "refuses this API key")

    field.fill(KEY)
    tab.record.fill("To be stored.")
    tab.ask()
    for button in ("Copy as curl", "Copy as Python"):
        tab.assert_shows(tab.run_snippet(button))
    tab.mark("team", "billing")
    tab.wait_until_saved()
    everything_stored = """async () => {
        const resultOf = request => new Promise(resolve => request.onsuccess = () => resolve(request.result));
        const found = [{...localStorage}, {...sessionStorage}, document.cookie, location.href];
        for (const {name} of await indexedDB.databases()) {
            const database = await resultOf(indexedDB.open(name));
            for (const store of database.objectStoreNames) {
                found.push(await resultOf(database.transaction(store).objectStore(store).getAll()));
            }
        }
        return JSON.stringify(found);
    }"""
    stored = tab.page.evaluate(everything_stored)
    assert "To be stored." in stored and KEY not in stored
    tab.reload()
    expect(field).to_have_value("")
