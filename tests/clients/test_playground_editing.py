"""Tests that the playground drops nothing that was typed, and shows each error beside its cause."""

from conftest import PHOTO
from playwright.sync_api import expect

pytest_plugins = ["playground_fixtures"]


def test_a_repeated_key_is_refused_and_stays_in_the_editor(tab):
    tab.as_json.check()
    for text, key in (
        ('{"q": {"type": "noul"},\n"q": {"type": "noul", "instructions": "Second?"}}', "q"),
        ('{"q": {"criteria": {"a": "first",\n"\\u0061": "second"}}}', "a"),
    ):
        tab.json.fill(text)
        for action in (tab.submit, tab.as_json.click):
            action()
            tab.assert_error_beside(tab.as_json, f'Line 2 repeats the key "{key}"')
        expect(tab.as_json).to_be_checked()
        expect(tab.json).to_have_value(text)

    tab.set_questions({"q": {"type": "noul"}})
    tab.record.fill('{"order": {"item": "kettle", "item": "lid"}}')
    tab.submit()
    tab.assert_error_beside(tab.record, 'repeats the key "item"')
    expect(tab.page.locator("#answered")).to_be_hidden()


def test_options_that_a_type_hides_survive_a_trip_through_json(tab):
    def options():
        return list(zip(tab.values("Option"), tab.values("Description"), strict=True))

    typed = options()
    assert len(typed) == 3
    kind = tab.question(1).get_by_label("Type")
    for hiding_type, old, new in (
        ("noul", "handle", "take"),
        ("box", '"team"', '"renamed"'),
        ("score", "take", "handle"),
    ):
        kind.select_option(hiding_type)
        tab.as_json.check()
        tab.json.fill(tab.json.input_value().replace(old, new))
        tab.as_json.uncheck()
        kind.select_option("choice")
        assert options() == typed, hiding_type


def test_a_refused_switch_of_editors_says_why_beside_the_checkbox(tab):
    tab.question(3).get_by_label("Id").fill("team")
    tab.as_json.click()
    tab.assert_error_beside(tab.as_json, 'Two questions are called "team"')
    expect(tab.as_json).not_to_be_checked()

    tab.question(3).get_by_label("Id").fill("mood")
    expect(tab.errors).to_have_count(0)
    for question in (
        {"type": "noul", "criteria": {"true": "It is late."}},
        {"criteria": ["a", "a"]},
        {"type": "noul", "instructions": "Two\nlines"},
        {"type": "noul", "threshold": "0.9"},
        {"type": "noul", "note": "mine"},
    ):
        tab.set_questions({"q": question})
        tab.as_json.click()
        tab.assert_error_beside(tab.as_json, "stays JSON")
        expect(tab.json).to_be_visible()


def test_an_error_about_a_question_is_in_its_card(tab):
    last = tab.question(3)
    last.get_by_label("Id").fill('the "mood"')
    last.get_by_label("Threshold").fill("90")
    tab.record.focus()
    tab.submit()
    tab.assert_error_beside(last.get_by_label("Threshold"), "from 0 to 1")

    # This error is the server's.
    last.get_by_label("Threshold").fill("")
    for _ in range(3):
        last.get_by_label("Remove option 1").click()
    tab.record.focus()
    tab.submit()
    tab.assert_error_beside(last.get_by_label("Id"), "must be a list of levels")

    tab.set_questions({"q": {"type": "<b>"}})
    tab.submit()
    tab.assert_error_beside(tab.json, "<b>")


def test_errors_about_images_are_beside_the_images(tab, tmp_path):
    notes, disguised = tmp_path / "notes.txt", tmp_path / "disguised.png"
    for path in (notes, disguised):
        path.write_text("This is no image.")
    tab.page.locator("#image-files").set_input_files([notes, disguised, PHOTO])
    tab.assert_error_beside(tab.button("Add images"), "notes.txt is not a PNG, JPEG, WebP or GIF file. disguised.png")
    expect(tab.page.locator("#images img")).to_have_count(1)

    tab.add_images(*[PHOTO] * 4)
    tab.button("Ask").click()
    tab.assert_error_beside(tab.button("Add images"), "there are 5 images")


def test_a_dead_server_is_reported_at_the_control_that_called_it(open_tab, start_server):
    server = start_server("--max-state-tokens", "200")
    tab = open_tab(server)
    tab.ask()
    tab.record.fill("A long record. " * 200)
    tab.submit()
    tab.assert_error_beside(tab.record, "the record has over 200 tokens")

    server.stop()
    slider = tab.page.get_by_label("Yes/no floor")
    for control, action in (
        (tab.button("Ask"), tab.submit),
        (slider, lambda: slider.fill("0.9")),
        (tab.button("Ask again"), tab.button("Ask again").click),
    ):
        action()
        tab.assert_error_beside(control, "The server does not answer")
