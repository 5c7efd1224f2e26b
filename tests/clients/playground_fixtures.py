"""The fixtures of the playground's tests: a browser, servers, and the steps that a user takes on the page.

The browser is Chromium, which must be on PATH. With PLAYGROUND_BROWSER=firefox, it is an installed Firefox.
Firefox 153 needs Playwright 1.62, because 1.66 sends it a command that it does not know.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
from conftest import FULMEN, KEY, MODEL
from playwright.sync_api import Browser, BrowserContext, Locator, Page, expect, sync_playwright

# The page shows a probability as a percentage with one decimal.
ROUNDING = 6e-4
DESKTOP = {"width": 1280, "height": 720}


class Server:
    """A running `fulmen serve`, which can be stopped and started again at the same address."""

    def __init__(self, *flags: str | Path, model: Path = MODEL) -> None:
        self.port = "0"
        self.start(*flags, model=model)

    def start(self, *flags: str | Path, model: Path = MODEL) -> None:
        command = [FULMEN, "serve", "--model", model, "--port", self.port, "--quiet", *flags]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        lines = []
        for line in self.process.stderr or ():
            if found := re.search(r"http://[\d.]+:(\d+)", line):
                self.url, self.port = found[0], found[1]
                return
            lines.append(line)
        pytest.fail(f"the server did not start: {lines}")

    def stop(self) -> None:
        with self.process:
            self.process.kill()

    def answers(self, body: dict[str, Any]) -> dict[str, Any]:
        """Asks the server directly, without the page."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self.url}/v1/systemone", json.dumps(body).encode(), headers)
        with opener.open(request) as response:
            return json.load(response)["answers"]


class Tab:
    """The playground in one tab of the browser."""

    def __init__(self, page: Page, downloads: Path) -> None:
        self.page = page
        self.downloads = downloads
        self.record = page.get_by_label("Record", exact=True)
        self.as_json = page.get_by_label("Edit as JSON")
        self.json = page.get_by_label("Questions as JSON")
        self.errors = page.locator("[role=alert]:not(:empty)")

    def button(self, name: str) -> Locator:
        return self.page.get_by_role("button", name=name, exact=True)

    def question(self, number: int) -> Locator:
        """Locates a question of the form, counted from 1."""
        return self.page.get_by_role("group", name=f"Question {number}", exact=True)

    def card(self, name: str) -> Locator:
        """Locates the answer to the question `name`."""
        return self.page.locator("#answers").get_by_role("group", name=name, exact=True)

    def values(self, label: str) -> list[str]:
        return [field.input_value() for field in self.page.get_by_label(label, exact=True).all()]

    def wait_until_ready(self) -> None:
        expect(self.page.get_by_label("Model A")).to_be_visible()

    def wait_until_saved(self) -> None:
        expect(self.page.locator("#saved")).to_have_text("Saved in this browser")

    def wait_for_answers(self) -> None:
        expect(self.page.locator("#status")).to_contain_text("tokens in")
        expect(self.errors).to_have_count(0)

    def reload(self) -> None:
        self.page.reload()
        self.wait_until_ready()

    def come_back(self) -> None:
        """Does what the browser does when the user returns from another window."""
        self.page.evaluate("dispatchEvent(new Event('focus'))")

    def submit(self) -> None:
        self.page.keyboard.press("Control+Enter")

    def ask(self) -> None:
        self.submit()
        self.wait_for_answers()

    def set_questions(self, questions: dict[str, Any]) -> None:
        self.as_json.check()
        self.json.fill(json.dumps(questions))

    def add_images(self, *paths: Path) -> None:
        images = self.page.locator("#images img")
        count = images.count()
        self.page.locator("#image-files").set_input_files(paths)
        expect(images).to_have_count(count + len(paths))

    def mark(self, name: str, option: str) -> None:
        self.card(name).get_by_label(f"{option} is right").check()

    def probabilities(self, name: str, side: int = 0) -> list[float]:
        """Returns the probabilities that an answer shows for side A (0) or side B (1)."""
        texts = self.card(name).locator(f".side-{side} .percent").all_inner_texts()
        return [float(text.removesuffix("%")) / 100 for text in texts]

    def assert_shows(self, answers: dict[str, Any], side: int = 0) -> None:
        """Asserts that the page shows the probabilities of these answers and of no others."""
        expect(self.page.locator("#answers fieldset")).to_have_count(len(answers))
        for name, answer in answers.items():
            want = [answer["noul"], 1 - answer["noul"]] if "noul" in answer else answer["probabilities"].values()
            assert self.probabilities(name, side) == pytest.approx(list(want), abs=ROUNDING), name

    def assert_in_view(self, part: Locator) -> None:
        """Asserts that all of `part` is inside the window, and that nothing covers it."""
        expect(part).to_be_in_viewport(ratio=0.99)
        is_on_top = """node => {
            const {left, right, bottom} = node.getBoundingClientRect();
            return node.contains(document.elementFromPoint((left + right) / 2, bottom - 3));
        }"""
        assert part.evaluate(is_on_top)

    def assert_error_beside(self, control: Locator, text: str) -> None:
        """Asserts that the page's only error has `text`, is in view, and is within three lines of `control`."""
        expect(self.errors).to_contain_text([text])
        expect(self.errors).to_have_count(1)
        self.assert_in_view(self.errors)
        error, near = self.errors.bounding_box(), control.bounding_box()
        assert max(error["y"] - near["y"] - near["height"], near["y"] - error["y"] - error["height"]) < 66

    def snippet(self, button: str) -> str:
        self.button(button).click()
        return self.page.locator("#snippet").text_content()

    def copied_body(self) -> dict[str, Any]:
        return json.loads(self.snippet("Copy as curl").split("<<'JSON'\n")[1].removesuffix("JSON\n"))

    def run_snippet(self, button: str = "Copy as curl") -> dict[str, Any]:
        """Runs the snippet that a button copies, and returns the answers that it prints."""
        text = self.snippet(button)
        assert KEY not in text
        is_curl = button.endswith("curl")
        variables = os.environ | {"FULMEN_API_KEY": KEY, "no_proxy": "*"}
        output = subprocess.check_output(["bash"] if is_curl else [sys.executable], input=text.encode(), env=variables)
        return json.loads(output)["answers"] if is_curl else json.loads(output)

    def download(self) -> Path:
        """Downloads the marked rows. Playwright gets no event for that from Firefox, so this watches the folder."""
        earlier = set(self.downloads.iterdir())
        self.page.locator("#download").click()
        for _ in range(200):
            files = set(self.downloads.iterdir()) - earlier
            if len(files) == 1:
                [file] = files
                if file.suffix not in (".crdownload", ".part") and file.stat().st_size > 0:
                    return file
            self.page.wait_for_timeout(50)
        pytest.fail("nothing was downloaded")

    def downloaded_rows(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.download().read_text().splitlines()]

    def evaluate_download(self) -> dict[str, Any]:
        """Returns the scores that `fulmen eval` gives the marked rows."""
        command = [FULMEN, "eval", "--model", MODEL, "--data", self.download(), "--json"]
        return json.loads(subprocess.check_output(command))


def find_program(*names: str) -> str:
    return next(filter(None, map(shutil.which, names)), None) or pytest.fail(f"install {names[0]}")


@pytest.fixture(scope="module")
def downloads(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return tmp_path_factory.mktemp("downloads")


# Playwright runs an event loop, which must not outlast these tests and meet those of other clients.
@pytest.fixture(scope="module")
def browser(downloads: Path) -> Iterator[Browser]:
    with sync_playwright() as playwright:
        if os.environ.get("PLAYGROUND_BROWSER") == "firefox":
            # This channel drives an ordinary Firefox by WebDriver BiDi, instead of Playwright's own build.
            path = find_program("firefox", "firefox-esr")
            # Playwright cannot follow a page out of the back/forward cache, and turns that off in Chromium too.
            settings = {"browser.sessionhistory.max_total_viewers": 0}
            launched = playwright.firefox.launch(
                channel="moz-firefox", executable_path=path, downloads_path=downloads, firefox_user_prefs=settings
            )
        else:
            path = find_program("chromium", "chromium-browser")
            launched = playwright.chromium.launch(executable_path=path, downloads_path=downloads)
        yield launched
        launched.close()


@pytest.fixture
def profile(browser: Browser) -> Iterator[BrowserContext]:
    """Yields a browser profile with empty storage."""
    context = browser.new_context(viewport=DESKTOP)
    context.set_default_timeout(10_000)
    yield context
    context.close()


@pytest.fixture
def open_tab(profile: BrowserContext, downloads: Path) -> Iterator[Callable[[Server], Tab]]:
    """Yields a function that opens a tab. A script error, a CSP violation or another host fails the test."""
    faults = []

    def open_new(server: Server) -> Tab:
        page = profile.new_page()
        own = (server.url, f"blob:{server.url}", "data:")
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: re.search("Content.Security.Policy", line.text) and faults.append(line.text))
        page.on("request", lambda sent: sent.url.startswith(own) or faults.append(sent.url))
        page.on("dialog", lambda dialog: dialog.accept())
        page.goto(server.url)
        tab = Tab(page, downloads)
        tab.wait_until_ready()
        return tab

    yield open_new
    assert not faults


@pytest.fixture
def start_server() -> Iterator[Callable[..., Server]]:
    """Yields a function that starts a server for this test alone."""
    servers = []

    def start(*flags: str | Path, model: Path = MODEL) -> Server:
        servers.append(Server(*flags, model=model))
        return servers[-1]

    yield start
    for server in servers:
        server.stop()


@pytest.fixture(scope="module")
def usual_server() -> Iterator[Server]:
    """Yields a server with the tiny Qwen3.5 and its adapter `tuned`."""
    server = Server("--adapter", f"tuned={MODEL}/adapter")
    yield server
    server.stop()


@pytest.fixture
def tab(open_tab: Callable[[Server], Tab], usual_server: Server) -> Tab:
    return open_tab(usual_server)
