"""The history and the file: beside other threads and processes, crashes, deletions and backups."""

import hashlib
import multiprocessing
import os
import shutil
import sqlite3
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest

from hcedge import InputError, KnownError, forget
from hcedge.inference.known import decide, snapshot
from tests.runtime.inference.known.drawn import CAPTION, SPACE, found, meme, open_known, query, remember, saved

WORDS = CAPTION.split("\n")[0].encode()


def copies(entry, names):
    event, evidence = entry
    return [(replace(event, id=name, uid=f"{event.uid} {name}"), evidence) for name in names]


def test_the_last_decision_wins_and_forgetting_it_restores_the_one_before(known):
    reports = [f"report {number}" for number in range(200)]
    known.remember(copies(decide(query(meme(0)), 1), reports))
    assert found(known, meme(0)) == "report 199"
    remember(known, 0, "appeal", meme(0))
    assert found(known, meme(0)) == "appeal"
    remember(known, 1, "copy", meme(0).convert("L"))
    assert found(known, meme(0)) == "copy"
    ids = ["copy", "appeal", *reports[1:]]
    assert forget([*ids, "never there", "copy"], known.path) == ids
    assert (found(known, meme(0)), len(known)) == ("report 0", 1)


def test_an_id_that_is_used_again_replaces_only_a_decision_on_the_same_meme(known):
    for label, seed in [(0, 0), (1, 0), (1, 1)]:
        remember(known, label, 7, meme(seed))
    assert [event.ended_by for event in known.listing()] == [2, None, None]
    assert (len(known), found(known, meme(0).convert("L")), found(known, meme(1))) == (2, "7", "7")
    assert (forget(7, known.path), len(known)) == (["7"], 0)
    assert remember(known, 1, None, meme(0)) == remember(known, 0, None, meme(0)) != remember(known, 1, None, meme(1))


@pytest.mark.parametrize(
    "wrong", [{"label": 2}, {"label": "1"}, {"id": ""}, {"id": "a" * 1025}, {"reason": "a" * 5000}, {"moderator": 7}]
)
def test_a_wrong_label_id_or_note_is_refused(wrong):
    with pytest.raises(InputError):
        decide(query(meme(0)), **{"label": 1} | wrong)


def test_the_history_shows_who_decided_and_forgot_while_the_content_is_gone(known, tmp_path):
    file, name = saved(meme(0)), "bad \udcff name"
    known.remember([decide(query(file), 1, name, moderator="night shift", reason="off topic", source="post 17")])
    (event,) = known.listing()
    assert (event.file_hash, event.source, event.reason) == (hashlib.sha256(file).hexdigest(), "post 17", "off topic")
    snapshot(known.path, tmp_path / "copy")
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o600}
    content = (WORDS, event.file_hash.encode(), b"post 17", b"off topic")
    assert all(part in known.path.read_bytes() for part in content)
    assert forget(name, known.path, moderator="day shift", reason="appeal")
    assert not any(part in known.path.read_bytes() for part in content)
    lines = [(line.action, line.moderator, line.reason, line.ended_by) for line in known.listing()]
    assert lines == [("blocked", "night shift", None, 2), ("forgotten", "day shift", "appeal", None)]
    assert known.listing(0, 1)[0].time == event.time
    assert found(open_known(tmp_path / "copy"), file) is not None


def test_a_file_that_takes_the_path_is_used_at_once(known, tmp_path):
    remember(known, 1, "first", meme(0))
    shutil.copy(known.path, tmp_path / "backup")
    shutil.copy(known.path, tmp_path / "fork")
    for seed in (1, 5):
        remember(open_known(tmp_path / "fork"), 1, "forked", meme(seed))
    remember(open_known(tmp_path / "new", replace(SPACE, common=-SPACE.common)), 1, "new", meme(2))
    for name, seed, expected in [("backup", 0, "first"), ("fork", 1, "forked"), ("new", 2, "new")]:
        forget("first", known.path)
        assert found(known, meme(seed)) is None
        shutil.copy(tmp_path / name, known.path)
        assert found(known, meme(seed)) == expected


@pytest.mark.parametrize("lose", [os.unlink, lambda path: os.truncate(path, 0)])
def test_a_lost_file_is_an_error_and_is_never_created_again(known, tmp_path, lose):
    lose(known.path)
    for call in (known.check, lambda: found(known, meme(0)), lambda: open_known(known.path)):
        with pytest.raises(KnownError):
            call()
    with pytest.raises(KnownError, match="does not exist"):
        open_known(tmp_path / "never made", create=False)
    assert not any(path.stat().st_size for path in tmp_path.iterdir())


def test_a_file_that_cannot_be_used_is_a_clear_error_and_is_left_alone(known, tmp_path):
    remember(known, 1, "tea", meme(0))
    with pytest.raises(KnownError, match="another backbone"):
        open_known(known.path, replace(SPACE, towers="b" * 64))
    (tmp_path / "text").write_text("not a database, but long enough to have a header " * 9)
    with closing(sqlite3.connect(tmp_path / "other")) as other, closing(sqlite3.connect(known.path)) as newer:
        other.execute("CREATE TABLE theirs (a)")
        newer.execute("PRAGMA user_version = 3")
    for name, message in [("text", "not a database"), ("other", "not a file of known"), (known.path.name, "upgrade")]:
        before = (tmp_path / name).read_bytes()
        for use in (open_known, lambda path: forget("tea", path)):
            with pytest.raises(KnownError, match=message):
                use(tmp_path / name)
        assert (tmp_path / name).read_bytes() == before
    for path in (tmp_path, tmp_path / "no folder" / "decisions"):
        with pytest.raises(KnownError):
            open_known(path)


@pytest.mark.parametrize("column", ["features", "outlines"])
def test_a_damaged_entry_is_an_error_and_not_a_miss(known, column):
    remember(known, 1, "tea", meme(0))
    with closing(sqlite3.connect(known.path)) as database, database:
        database.execute(f"UPDATE evidence SET {column} = x'010203'")
    with pytest.raises(KnownError, match="damaged"):
        found(known, meme(0))


def test_a_read_only_file_is_read_without_anything_being_put_beside_it(known, tmp_path, monkeypatch):
    remember(known, 1, "tea", meme(0))
    monkeypatch.setattr(os, "access", lambda *_: False)  # No permission would stop root.
    changed = tmp_path.stat().st_mtime_ns
    assert found(open_known(known.path), meme(0)) == "tea"
    assert tmp_path.stat().st_mtime_ns == changed
    with pytest.raises(KnownError):
        forget("tea", known.path)


def test_a_lookup_waits_for_no_reader_and_no_writer(known):
    remember(known, 1, "first", meme(0))
    start = time.monotonic()
    with closing(sqlite3.connect(known.path)) as reader, closing(sqlite3.connect(known.path)) as writer:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM history").fetchone()
        remember(known, 1, "second", meme(1))
        writer.execute("BEGIN EXCLUSIVE")
        writer.execute("DELETE FROM evidence")
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(remember, known, 1, "third", meme(2))
            assert [found(known, meme(seed)) for seed in range(3)] == ["first", "second", None]
            writer.rollback()
    assert waiting.result() == found(known, meme(2))
    assert time.monotonic() - start < 15  # A wait for a lock would take 30 s.


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_threads_and_forked_processes_see_each_others_decisions_on_their_next_call(known):
    files = [saved(meme(seed)) for seed in range(14)]

    def write_and_read(seed):
        remember(known, 1, seed, files[seed])
        assert found(known, files[seed]) == str(seed)

    write_and_read(0)
    children = [multiprocessing.get_context("fork").Process(target=write_and_read, args=(seed,)) for seed in (12, 13)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(write_and_read, range(12))
        for child in children:
            child.start()
        list(results)
    for child in children:
        child.join(60)
        assert child.exitcode == 0
    assert (found(known, files[12]), found(known, files[13]), len(known)) == ("12", "13", 14)


FORKS_DURING_OVERLAYS = """
import os, threading
from tests.runtime.inference.known.drawn import meme, query
first, second = (query(meme(seed)).pictures()[0] for seed in (0, 1))
def overlay():
    for _ in range(60):
        second.overlay(first.outline(), thorough=True)
(thread := threading.Thread(target=overlay)).start()
while thread.is_alive():
    os.waitpid(os.fork() or os._exit(0), 0)
"""


def test_a_fork_during_a_comparison_hangs_neither_thread():
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "2"}
    subprocess.run([sys.executable, "-c", FORKS_DURING_OVERLAYS], env=environment, timeout=60, check=True)


KILLED_WRITER = """
import os, signal, sqlite3, sys
from hcedge.inference.known import Event
from hcedge.inference.known.record import transaction
from tests.runtime.inference.known.drawn import meme, open_known, remember

known = open_known(sys.argv[1])
reader = sqlite3.connect(known.path)  # It keeps the next decision in the log.
reader.execute("BEGIN")
reader.execute("SELECT * FROM history").fetchone()
remember(known, 1, "acknowledged", meme(2))
with transaction(known.path, write=True) as record:
    for _ in range(2000):
        record.add(Event(0, "forgotten", "unfinished", reason="long " * 800))
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_killed_writer_loses_nothing_acknowledged_and_its_log_does_not_ruin_a_backup(known, tmp_path):
    remember(known, 1, "backed up", meme(0))
    snapshot(known.path, tmp_path / "restored")
    remember(known, 1, "later", meme(1))
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER, known.path]).returncode == -9
    for suffix in ("-wal", "-shm"):
        shutil.copy(f"{known.path}{suffix}", tmp_path / f"restored{suffix}")
    assert (tmp_path / "restored-wal").stat().st_size > 1e6
    assert [event.id for event in open_known(known.path).listing()] == ["backed up", "later", "acknowledged"]
    restored = open_known(tmp_path / "restored")
    assert ([event.id for event in restored.listing()], found(restored, meme(0))) == (["backed up"], "backed up")
