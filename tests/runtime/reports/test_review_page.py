"""The review page, as a moderator uses it in headless Chromium."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from hcedge import Manifest
from hcedge.bundle.settings import HATEFUL
from hcedge.manifests.targets import full_truth
from hcedge.reports.review import review

browsers = pytest.importorskip("tests.browser", reason="needs playwright")
pytestmark = pytest.mark.skipif(not browsers.CHROMIUM, reason="needs chromium on PATH")

MARKUP = '</script><!--<img src="x" onerror="alert(1)">$style'


@pytest.fixture(scope="module")
def browser():
    with browsers.chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    """Opens pages in one profile. A script's error, a dialog or a request for anything but the page fails the test."""
    context, faults = browser.new_context(), []

    def visit(path):
        tab = context.new_page()
        tab.on("pageerror", faults.append)
        tab.on("console", faults.append)
        tab.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        tab.on(
            "request", lambda sent: sent.url in (path.as_uri(),) or sent.url[:5] == "data:" or faults.append(sent.url)
        )
        tab.goto(path.as_uri())
        return tab

    visit.context = context
    yield visit
    context.close()
    assert not faults


@pytest.fixture
def write_page(fp32, write_manifest, tmp_path):
    def write(rows, name="review.html"):
        return tmp_path / name, review(fp32, write_manifest(rows), tmp_path / name).uploads

    return write


def unlabelled(memes):
    return [{"id": meme.id, "img": meme.image, "text": meme.caption} for meme in memes]


def press(tab, *keys):
    for key in keys:
        tab.keyboard.press(key)


def download(tab, folder):
    with tab.expect_download() as started:
        press(tab, "d")
    started.value.save_as(path := folder / "Downloads" / started.value.suggested_filename)
    return path, [json.loads(line) for line in path.read_text().splitlines()]


def decisions(tab):
    return tab.locator(".row b").evaluate_all(
        "marks => marks.map(mark => mark.hidden ? '-' : mark.textContent[0]).join('')"
    )


def test_decisions_survive_a_reload_and_change_the_next_prediction(
    cli, bundle, memes, write_manifest, visit, tmp_path, monkeypatch
):
    chosen = memes[0:24:3]  # No two of these share an image.
    shutil.copytree(chosen[0].image.parent, tmp_path / "img")
    write_manifest([row | {"img": f"img/{row['img'].name}"} for row in unlabelled(chosen)])
    monkeypatch.chdir(tmp_path)

    def predict(*options):
        lines = cli("predict", bundle, "memes.jsonl", *options).stdout.splitlines()
        return {row["id"]: row for row in map(json.loads, lines)}

    before = predict()
    highest, *_, lowest = sorted(before, key=lambda name: -before[name]["score"])
    assert (before[highest]["label"], before[lowest]["label"]) == (1, 0)
    cli("review", bundle, "memes.jsonl", "-o", "review.html")
    tab = visit(tmp_path / "review.html")
    press(tab, "a", "b", "u", "End", "b", "k")
    place = tab.inner_text("#name")
    tab.reload()
    assert (decisions(tab), tab.inner_text("#name")) == ("A------B", place)
    path, rows = download(tab, tmp_path)
    assert [(row["id"], row["label"]) for row in rows] == [(highest, 0), (lowest, 1)]
    monkeypatch.chdir(path.parent)
    cli("remember", bundle, path.name, "--known", tmp_path / "known.db")
    monkeypatch.chdir(tmp_path)
    after = predict("--known", "known.db")
    assert (after[highest]["label"], after[lowest]["label"]) == (0, 1)


def test_the_download_holds_only_decisions_and_gives_text_only_where_it_was_given(write_page, memes, visit, tmp_path):
    image, long_id = str(memes[0].image), 2**63 + 1
    rows = [
        {"id": long_id, "img": image, "text": "tea \ud83d time", "label": 1, "source": "a forum"},
        {"id": "empty", "img": image, "text": ""},
        {"id": "absent", "img": image},
        {"id": "broken", "img": __file__, "text": "no picture"},
    ]
    path, uploads = write_page(rows)
    tab = visit(path)
    for place in range(len(uploads)):
        press(tab, "Home", *"j" * place, "0")
    saved, found = download(tab, tmp_path)
    expected = [{name: row[name] for name in ("id", "img", "text") if name in row} | {"label": 0} for row in rows[:3]]
    assert sorted(found, key=str) == sorted(expected, key=str)
    assert {meme.image for meme in Manifest(saved)} == {Path(image)}
    assert full_truth(Manifest(saved), [HATEFUL]).tolist() == [[0]] * 3  # This is how `train` reads it.


def test_an_upload_is_blurred_until_it_is_chosen_and_its_text_stays_text(write_page, memes, visit):
    rows = [{"id": f"{MARKUP}\u202e{row}", "img": memes[0].image, "text": MARKUP} for row in range(2)]
    tab = visit(write_page([*rows, {"img": MARKUP}], "<b>.html")[0])

    def sharpness():
        tab.locator("#stage img").evaluate("image => image.decode()")
        width = tab.locator("#stage img").evaluate("image => image.naturalWidth")
        return width > 100, tab.locator("#caption").evaluate("text => getComputedStyle(text).filter") == "none"

    tab.click("#filters [name='Undecided']")
    assert sharpness() == (False, False)
    press(tab, " ")
    assert sharpness() == (True, True)
    assert (tab.inner_text("#caption"), tab.inner_text("#name")) == (MARKUP, f"{MARKUP}\\u202e0")
    press(tab, "j")
    assert sharpness() == (False, False)
    tab.click("#filters [name='No score']")
    assert "missing_file" in tab.inner_text("#facts")
    assert (tab.locator("img").count(), tab.title()) == (0, "Review: <b>")


def test_pages_keep_their_decisions_apart_and_tabs_share_them(write_page, memes, visit):
    (path, _), (other, _) = write_page(unlabelled(memes[:3])), write_page(unlabelled(memes[:3]), "other.html")
    first, second = visit(path), visit(path)
    press(first, "b")
    second.wait_for_selector(".row b:not([hidden])")
    press(second, "End", "a")
    first.wait_for_selector(".row:last-child b:not([hidden])")
    assert (decisions(first), decisions(visit(other))) == ("B-A", "---")
    path.unlink()
    assert decisions(visit(write_page(unlabelled(memes[3:6]))[0])) == "---"


def test_a_held_key_or_a_shortcut_of_the_browser_decides_nothing_more(write_page, memes, visit):
    tab = visit(write_page(unlabelled(memes[:3]))[0])
    press(tab, "Control+a")
    for _ in range(3):
        tab.keyboard.down("b")
    assert decisions(tab) == "B--"


def test_without_storage_the_page_says_so_and_still_works(write_page, memes, visit, tmp_path):
    visit.context.add_init_script("Storage.prototype.setItem = () => { throw new Error('full') }")
    tab = visit(write_page(unlabelled(memes[:3]))[0])
    press(tab, "b", "a")
    assert tab.is_visible("#unsaved")
    assert [row["label"] for row in download(tab, tmp_path)[1]] == [1, 0]


def test_every_scored_frame_of_an_animation_is_shown(write_page, visit, tmp_path):
    first, *others = (Image.new("RGB", (64, 64), colour) for colour in ("red", "green", "blue"))
    first.save(tmp_path / "clip.gif", save_all=True, append_images=others, duration=500)
    tab = visit(write_page([{"img": "clip.gif", "text": "three colours"}])[0])
    press(tab, " ")
    assert len(set(tab.locator("#stage img").evaluate_all("images => images.map(image => image.src)"))) == 3
