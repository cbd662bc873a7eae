"""The record, the index and the matching rules, on made-up features."""

import itertools
import multiprocessing
import os
import shutil
import signal
import sqlite3
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from hcedge import InputError, KnownError, forget
from hcedge.inference.known import Decision, KnownMemes, Space, snapshot
from hcedge.inference.towers import Features
from hcedge.inputs.preprocessing import PreparedMeme

WIDTH = 256
SPACE = Space("tiny", "a" * 64, np.eye(WIDTH, dtype=np.float32)[0])
CAPTION = "when the kettle is on and the biscuits have all gone"


def meme(seed, caption=CAPTION, cosine=1.0, read=False, pixels=None):
    """A meme whose picture has this cosine with picture `seed`, once the large part that all share is set aside."""
    rng = np.random.default_rng(seed)
    own, other = np.linalg.qr(rng.normal(size=(WIDTH - 1, 2)))[0].T
    features = np.array([[3, *(cosine * own + (1 - cosine**2) ** 0.5 * other)]], np.float32)
    if pixels is None:
        pixels = np.asarray(Image.fromarray(rng.integers(256, size=(4, 4, 3), dtype=np.uint8)).resize((224, 224)))
    return PreparedMeme(pixels[None], [0], [[0]], caption if read else None, caption), Features(features, features)


def decide(known, label, name, *arguments, **options):
    return known.remember([Decision(label, *meme(*arguments, **options), name)])[0]


def found(known, *arguments, **options):
    prepared, features = meme(*arguments, **options)
    (match,) = known.match([prepared], [features])
    return match and match.id


@pytest.fixture
def known(tmp_path):
    return KnownMemes(tmp_path / "decisions ?#%", SPACE)


@pytest.mark.parametrize(
    ("caption", "cosine", "read", "matches"),
    [
        (CAPTION, 0.55, False, True),
        (CAPTION, 0.35, False, False),
        ("WHEN THE KETTLE IS ON,\nand the bis\u200bcuits have all gone!", 1, False, True),
        (f"posted by daily pictures {CAPTION} 128 replies 512 shares", 0.6, True, True),
        ("en the kettle is on and the biscuits have al", 0.6, False, True),
        ("the biscuits have all", 0.7, True, True),
        ("whenthe kett1e is on andthe biscuils have all gone", 0.7, True, True),
        ("when the kettle is on and the muffins have all gone", 1, False, False),
        ("when the kettle is on you must not watch it boil", 1, True, False),
        ("the biscuits have all", 1, False, False),
        ("all gone", 1, True, False),
        ("", 1, True, False),
    ],
)
def test_a_blocked_meme_needs_both_its_picture_and_its_words(known, caption, cosine, read, matches):
    decide(known, 1, "tea", 0)
    assert found(known, 0, caption, cosine, read) == ("tea" if matches else None)


def test_the_fewer_words_a_meme_has_the_closer_its_picture_must_be(known):
    decide(known, 1, "none", 0, "")
    decide(known, 1, "few", 1, "ok")
    assert [found(known, 0, "", cosine) for cosine in (0.95, 0.85)] == ["none", None]
    assert [found(known, 1, "OK!", cosine) for cosine in (0.8, 0.7)] == ["few", None]
    assert found(known, 0, CAPTION) is found(known, 1, "no") is None
    assert found(known, 0, "@watermark", 0.95, read=True) == "none"


@pytest.mark.parametrize("read", [False, True])
def test_an_allowed_meme_matches_only_with_nothing_added(known, read):
    decide(known, 0, "tea", 0)
    picture = meme(0)[0].pixels[0]
    rounded = (picture + np.random.default_rng(0).integers(-2, 3, picture.shape)).clip(0, 255).astype(np.uint8)
    assert found(known, 0, CAPTION.upper(), 0.98, read, rounded) == "tea"
    for place in [(2, 2), (100, 90), (200, 210)]:
        marked = Image.fromarray(picture)
        ImageDraw.Draw(marked).text(place, "not", "white", stroke_width=1, stroke_fill="black")
        for caption in (CAPTION, f"{CAPTION} not"):
            assert found(known, 0, caption, read=read, pixels=np.asarray(marked)) is None


def test_an_allowed_meme_is_found_by_ocr_after_being_remembered_by_its_transcription(known):
    decide(known, 0, "tea", 0)
    assert found(known, 0, CAPTION.replace("l", "1", 1), read=True) == "tea"


def test_no_word_that_is_added_to_a_given_caption_inherits_an_allowance(known):
    decide(known, 0, "tea", 0)

    @given(st.text(st.characters(categories=("L", "N", "P", "So")), min_size=1), st.integers(0, len(CAPTION)))
    def check(word, place):
        assert found(known, 0, f"{CAPTION[:place]} {word} {CAPTION[place:]}") is None

    check()


def test_a_frame_that_is_added_to_an_allowed_meme_is_not_allowed_and_a_blocked_frame_is_found(known):
    (first, one), (second, two) = meme(0), meme(1)
    both = np.concatenate([one.image, two.image])
    pixels = np.concatenate([first.pixels, second.pixels])
    animation = [replace(first, pixels=pixels, frame_numbers=[0, 1])], [Features(both, both)]
    decide(known, 0, "allowed", 0)
    assert known.match(*animation) == [None]
    decide(known, 1, "blocked", 1)
    assert known.match(*animation)[0].id == "blocked"


def test_blocking_a_screenshot_blocks_its_picture_and_not_the_app(known):
    def screenshot(seed):
        both = np.concatenate([meme(seed)[1].image, meme(99)[1].image])
        return replace(meme(seed)[0], frame_numbers=[0, 0]), Features(both, both)

    known.remember([Decision(1, *screenshot(0), "tea")])
    same, other = known.match(*zip(screenshot(0), screenshot(1), strict=True))
    assert (same.id, other, found(known, 0)) == ("tea", None, "tea")


def test_another_post_under_the_same_long_heading_is_another_meme(known):
    heading = (
        f"{CAPTION} follow us for daily pictures, share with your friends, see all replies and quotes, log in to vote"
    )
    decide(known, 1, "tea", 0, f"{heading} marmalade improves every breakfast known", read=True)
    assert found(known, 0, f"{heading} marmalade irnprovcs every brcakfast known", read=True) == "tea"
    assert found(known, 0, f"{heading} bicycles require occasional tyre mending", read=True) is None


def test_the_last_decision_wins_and_forgetting_it_restores_the_one_before(known):
    known.remember(Decision(1, *meme(0), f"report {number}") for number in range(200))
    assert found(known, 0) == "report 199"
    decide(known, 0, "appeal", 0)
    assert found(known, 0) == "appeal"
    decide(known, 1, "copy", 0, cosine=0.9)
    assert found(known, 0) == "copy"
    ids = ["copy", "appeal", *(f"report {number}" for number in range(1, 200))]
    assert forget([*ids, "never there"], known.path) == ids
    assert (found(known, 0), len(known)) == ("report 0", 1)


def test_an_id_that_is_used_again_replaces_only_a_decision_on_the_same_meme(known):
    for label, seed in [(0, 0), (1, 0), (1, 1)]:
        decide(known, label, 7, seed)
    assert (len(known), found(known, 0, cosine=0.8), found(known, 1)) == (2, "7", "7")
    assert forget(7, known.path) == ["7"]
    assert len(known) == 0
    assert decide(known, 1, None, 0) == decide(known, 0, None, 0) != decide(known, 1, None, 1)


def test_a_meme_is_found_among_many_on_its_template_and_many_with_its_words(known):
    rng = np.random.default_rng(0)
    captions = [" ".join("".join(rng.choice(list("abcdefghij"), 5)) for _ in range(8)) for _ in range(300)]
    decide(known, 1, "tea", 0)
    prepared, features = meme(0)
    known.remember(Decision(1, replace(prepared, caption=caption), features) for caption in captions)
    known.remember(Decision(1, *meme(seed)) for seed in range(1, 300))
    assert found(known, 0, cosine=0.6) == known.nearest(*meme(0), 3)[0].id == "tea"


@pytest.mark.parametrize(("label", "name"), [(2, "a"), ("1", "a"), (1, ""), (1, "a" * 1025)])
def test_a_wrong_label_or_id_is_refused(label, name):
    with pytest.raises(InputError):
        Decision(label, *meme(0), name)


def test_the_file_is_private_and_a_forgotten_caption_is_gone_from_it(known, tmp_path):
    decide(known, 1, "bad \udcff name", 0)
    snapshot(known.path, tmp_path / "copy")
    assert [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()] == [0o600, 0o600]
    assert CAPTION.encode() in known.path.read_bytes()
    assert forget("bad \udcff name", known.path)
    assert CAPTION.encode() not in known.path.read_bytes()
    assert found(KnownMemes(tmp_path / "copy", SPACE), 0) is not None


def test_a_file_that_takes_the_path_is_used_at_once(known, tmp_path):
    decide(known, 1, "first", 0)
    shutil.copy(known.path, tmp_path / "backup")
    shutil.copy(known.path, tmp_path / "fork")
    decide(KnownMemes(tmp_path / "fork", SPACE), 1, "forked", 1)
    decide(KnownMemes(tmp_path / "new", replace(SPACE, common=-SPACE.common)), 1, "new", 2)
    known.remember(Decision(1, *meme(seed, str(seed))) for seed in range(10, 60))
    other = KnownMemes(tmp_path / "fork", SPACE)
    other.remember(Decision(1, *meme(seed, str(seed))) for seed in range(100, 200))
    for name, seed, expected in [("fork", 1, "forked"), ("backup", 0, "first"), ("new", 2, "new")]:
        assert found(known, 99) is None
        shutil.copy(tmp_path / name, known.path)
        assert found(known, seed) == expected
    known.path.unlink()
    with pytest.raises(KnownError, match="does not exist"):
        found(known, 0)


def test_a_file_that_cannot_be_used_is_a_clear_error_and_is_left_alone(known, tmp_path):
    with pytest.raises(KnownError, match="another backbone"):
        KnownMemes(known.path, replace(SPACE, towers="b" * 64))
    (tmp_path / "text").write_text("not a database, but long enough to have a header " * 9)
    with closing(sqlite3.connect(tmp_path / "other")) as other, closing(sqlite3.connect(known.path)) as newer:
        other.execute("CREATE TABLE theirs (a)")
        newer.execute("PRAGMA user_version = 2")
    for name, message in [("text", "not a database"), ("other", "not a file of known"), (known.path.name, "upgrade")]:
        before = (tmp_path / name).read_bytes()
        with pytest.raises(KnownError, match=message):
            KnownMemes(tmp_path / name, SPACE)
        assert (tmp_path / name).read_bytes() == before
    for path in (tmp_path, tmp_path / "no folder" / "decisions"):
        with pytest.raises(KnownError):
            KnownMemes(path, SPACE)


def test_a_damaged_entry_is_an_error_and_not_a_miss(known):
    decide(known, 1, "tea", 0)
    with closing(sqlite3.connect(known.path)) as database, database:
        database.execute("UPDATE decisions SET features = x'010203'")
    with pytest.raises(KnownError, match="damaged"):
        found(known, 0)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_threads_and_forked_processes_see_each_others_decisions_on_their_next_call(known):
    def write_and_read(seed):
        decide(known, 1, seed, seed)
        assert found(known, seed) == str(seed)

    children = [multiprocessing.get_context("fork").Process(target=write_and_read, args=(seed,)) for seed in (90, 91)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(write_and_read, range(24))
        for child in children:
            child.start()
        list(results)
    for child in children:
        child.join(60)
        assert child.exitcode == 0
    assert (found(known, 90), found(known, 91), len(known)) == ("90", "91", 26)


WRITER = """
import itertools, sys
import numpy as np
from hcedge.inference.known import Decision, KnownMemes, Space
from hcedge.inference.towers import Features
from hcedge.inputs.preprocessing import PreparedMeme

known = KnownMemes(sys.argv[1], Space("tiny", "a" * 64, np.ones(256)))
prepared = PreparedMeme(None, [0], [[0]], None, "tea")
for number in itertools.count():
    rows = np.random.default_rng(number).normal(size=(20, 1, 256))
    ids = known.remember(Decision(1, prepared, Features(row, row), f"{number}-{i}") for i, row in enumerate(rows))
    print(*ids, flush=True)
"""


def test_every_acknowledged_decision_survives_sigkill_in_the_middle_of_a_write(known):
    journal = known.path.with_name(f"{known.path.name}-journal")
    pauses = itertools.cycle([0.0005, 0.001, 0.002, 0.004])
    with subprocess.Popen([sys.executable, "-c", WRITER, known.path], stdout=subprocess.PIPE, text=True) as writer:
        acknowledged = [name for _ in range(3) for name in writer.stdout.readline().split()]
        while True:
            writer.send_signal(signal.SIGSTOP)
            os.waitpid(writer.pid, os.WUNTRACED)
            if journal.exists():
                break
            writer.send_signal(signal.SIGCONT)
            acknowledged += writer.stdout.readline().split()
            time.sleep(next(pauses))
        writer.kill()
        acknowledged += writer.stdout.read().split()
    assert len(KnownMemes(known.path, SPACE)) == len(acknowledged) >= 60
    assert forget(acknowledged, known.path) == acknowledged
