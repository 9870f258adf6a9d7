"""The dashboard in headless Chromium. With DASHBOARD_PICTURE=FILE, the first test saves the README's picture."""

import os
import re
import shutil
import signal
from pathlib import Path

import pytest
from harness import PATIENCE
from playwright.sync_api import expect, sync_playwright
from shell import until
from watching import MARKUP, Watched

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        errors, hosts = [], set()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: hosts.add(request.url.split("/")[2]))
        yield page
        assert not errors and len(hosts) == 1


def test_a_standby_shows_a_kill_a_hang_and_a_freeze(page, tmp_path):
    with Watched(tmp_path, "detector") as watched:
        page.goto(f"http://{watched.http[1 - watched.leader]}/")
        expect(page.locator("#empty")).to_be_visible()
        expect(page.locator("#role")).to_contain_text("standby of")
        for number in range(4):
            watched.add(f"w{number}", "ab"[number % 2])
        rows, summary = page.locator("#workers tr"), page.locator("#summary")
        expect(rows.locator(".pill")).to_have_text(["working"] * 4)
        expect(page.locator("#groups td")).to_have_text(["rack a", "w0, w2", "rack b", "w1, w3"])
        expect(page.locator("#shapes")).to_contain_text("w0 (9, 4)")

        def let_pass(steps):
            step = watched.job()["step"]
            until(lambda: watched.job()["step"] > step + steps)

        let_pass(60)
        watched.workers["w0"].stop()
        expect(rows.locator("b")).to_have_text(["w1", "w2", "w3"])
        expect(page.locator("#events li").first).to_contain_text("death")
        expect(page.locator("#step-time .mark.bad")).to_have_count(1)
        let_pass(40)
        watched.add("w4")
        expect(rows.locator(".pill")).to_have_text(["working"] * 4)
        let_pass(60)
        for chart in ("step-time", "goodput"):
            assert len(page.locator(f"#{chart} .curve").get_attribute("points").split()) > 3
        expect(page.locator("#recorded h2")).to_have_text([re.compile("gradient norm1.5"), re.compile(r"loss\d\.\d")])
        heights = [
            float(at.split(",")[1])
            for at in page.get_by_label("loss").locator(".curve").get_attribute("points").split()
        ]
        assert len(heights) > 3 and heights[0] < heights[-1]

        flag = watched.hang("w2")
        expect(summary).to_contain_text("Waiting for w2: not yet in all_gather")
        expect(rows.locator(".pill")).to_have_text(["working", "holding up", "working", "working"])
        page.screenshot(path=os.environ.get("DASHBOARD_PICTURE", tmp_path / "dashboard.png"), full_page=True)
        flag.unlink()
        expect(summary).to_contain_text("Moving")

        tasks = Path(f"/proc/{watched.workers['w3'].process.pid}/task").glob("*/children")
        for child in [pid for task in tasks for pid in task.read_text().split()]:
            if b"watched.py" in Path(f"/proc/{child}/cmdline").read_bytes():
                os.kill(int(child), signal.SIGSTOP)
        expect(summary).to_contain_text("Waiting for w3: silent for")

        watched.coordinators[1 - watched.leader].stop()
        expect(page.locator("#trouble")).to_contain_text("does not answer")


def test_a_shortage_of_copies_is_shown_until_it_is_over(page, tmp_path):
    with Watched(tmp_path, "lm", copies=2) as watched:
        watched.add("w0")
        page.goto(f"http://{watched.http[watched.leader]}/")
        expect(page.locator("#summary")).to_contain_text("5 of 5 pieces of its sharded state are short of copies")
        expect(page.locator("#figures")).to_contain_text("fewest copies1 of 2")
        watched.add("w1")
        expect(page.locator("#figures")).to_contain_text("fewest copies2 of 2")
        expect(page.locator("#summary")).not_to_contain_text("short")


def test_replicas_are_shown(page, tmp_path):
    with Watched(tmp_path, "lm") as watched:
        for name in "ab":
            watched.add(name, options=["-n2", "--replica-size=2"])
        page.goto(f"http://{watched.http[watched.leader]}/")
        expect(page.locator("#replicas td")).to_have_text(
            ["a-r0", "working", "a-0, a-1", "b-r0", "working", "b-0, b-1"]
        )
        expect(page.locator("#figures")).to_contain_text("replicas2 of size 2")
        watched.workers["a"].stop()
        expect(page.locator("#replicas b")).to_have_text(["b-r0"])


def test_markup_in_names_stays_text(page, tmp_path):
    with Watched(tmp_path, MARKUP) as watched:
        watched.add(MARKUP, MARKUP)
        page.goto(f"http://{watched.http[watched.leader]}/")
        page.locator("#jobs a").click()
        for part in ("jobs", "name", "workers", "groups", "shapes", "events", "goodput title"):
            expect(page.locator(f"#{part}").first).to_contain_text(MARKUP)
        expect(page.locator("#goodput .curve")).to_be_attached()
        assert page.locator("img").count() == 0 and page.evaluate("window.broken") is None
