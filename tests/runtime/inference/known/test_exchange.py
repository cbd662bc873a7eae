"""Exports, replicas and lists of PDQ hashes."""

import io
import sys

import numpy as np
import pytest
from PIL import Image, ImageOps

from hcedge import KnownError, forget
from hcedge.inference.known import export_known, import_known
from tests.runtime.inference.known.drawn import CAPTION, found, meme, open_known, remember, saved, scene


def exported(known, **options):
    export_known(known.path, stream := io.BytesIO(), **options)
    return stream.getvalue()


def test_an_export_fills_a_replica_and_keeps_it_up_to_date(known, tmp_path):
    for seed, label in [(0, 1), (1, 0), (2, 0), (2, 1)]:
        remember(known, label, seed, saved(meme(seed)))
    export_known(known.path, first := tmp_path / "first.jsonl")
    assert import_known(first, tmp_path / "replica") == 4
    replica = open_known(tmp_path / "replica")
    assert (exported(replica), replica.digest()) == (first.read_bytes(), known.digest())
    assert [found(replica, saved(meme(seed), "JPEG", quality=90)) for seed in range(4)] == ["0", "1", "2", None]
    remember(replica, 1, 2, meme(7))  # This is another meme, under an id that is then forgotten elsewhere.
    forget(2, known.path)
    assert replica.digest() != known.digest()
    (tmp_path / "second.jsonl").write_text(exported(known).decode(), "utf-16", newline="\r\n")
    assert [import_known(file, replica.path) for file in (tmp_path / "second.jsonl", first)] == [1, 0]
    assert [found(replica, meme(seed)) for seed in (0, 2, 7)] == ["0", None, "2"]
    assert [event.lettering for event in replica.listing(2, 2)] == [None, None]


def test_files_that_were_given_the_same_decisions_agree(known, tmp_path):
    other, decisions = open_known(tmp_path / "other"), [(1, "a", saved(meme(0))), (0, "b", saved(meme(1)))]
    for file, order in [(known, decisions), (other, decisions[::-1])]:
        for decision in order:
            remember(file, *decision)
    assert known.digest() == other.digest()
    for file, labels in [(known, (0, 1)), (other, (1, 0))]:
        for label in labels:
            remember(file, label, label, saved(meme(2)))
    assert known.digest() != other.digest()


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-40],
        lambda data: data[: data.rindex(b"\n", 0, -1)],
        lambda data: data.replace(b'"outlines":"eJ', b'"outlines":"AA'),
        lambda data: data.replace(b'"features":"', b'"features":"AAAA'),
        lambda data: b"id,label\n1,1\n",
        lambda data: b"",
    ],
)
def test_a_damaged_export_adds_nothing(known, tmp_path, damage):
    remember(known, 0, "a", meme(0))
    remember(known, 1, "b", meme(1))
    (tmp_path / "export").write_bytes(damage(exported(known)))
    replica = open_known(tmp_path / "replica")
    for path in (replica.path, tmp_path / "new"):
        with pytest.raises(KnownError, match="export"):
            import_known(tmp_path / "export", path)
    assert not replica.listing() and not (tmp_path / "new").exists()


def test_pdq_hashes_are_exchanged_in_the_form_that_metas_library_gives(known, tmp_path, monkeypatch):
    pdqhash = pytest.importorskip("pdqhash")

    def hashed(image, flipped=0):
        bits = pdqhash.compute(np.array(image))[0] ^ (np.arange(256) < flipped)
        return f"{int(''.join(map(str, bits)), 2):064x}"

    remember(known, 1, "ours", meme(0))
    remember(known, 1, "only with its caption", scene(1), "", CAPTION)
    remember(known, 0, "allowed", meme(2))
    assert exported(known, only_pdq=True).decode().split() == [hashed(meme(0))]
    black = Image.new("RGB", (99, 99))
    rows = [
        f"{hashed(image, flipped).upper()},100"
        for image, flipped in [(meme(3), 0), (meme(4), 31), (meme(5), 60), (black, 0)]
    ]
    (listed := tmp_path / "partner.csv").write_text("\n".join(["hash,quality", "# May", *rows, ""]), "utf-8-sig")
    assert [import_known(listed, tmp_path / "new", reason="shared") for _ in range(2)] == [4, 0]
    partner = open_known(tmp_path / "new")
    ids = [event.id for event in partner.listing()]
    uploads = (saved(meme(3), "JPEG"), ImageOps.mirror(meme(3)), meme(4), meme(5), black)
    assert [found(partner, upload, None) for upload in uploads] == [ids[0], ids[0], ids[1], None, None]
    remember(partner, 0, "appeal", meme(3))
    forget(ids[1], partner.path)
    assert (import_known(listed, partner.path), found(partner, meme(3)), found(partner, meme(4))) == (0, "appeal", None)
    monkeypatch.setitem(sys.modules, "pdqhash", None)
    assert remember(known, 1, "later", meme(6)) == found(known, meme(6))
    with pytest.raises(KnownError, match=r"\[pdq\]"):
        open_known(partner.path)
