"""A seeded fuzz run of the manifest reader and caption cleaning. Set HCEDGE_FUZZ_ROUNDS for a longer one."""

import os
import random
from contextlib import suppress

from hcedge import Manifest, ManifestError
from hcedge.inputs.captions import clean
from tests.runtime.inputs.test_disguises import FONTS, INVISIBLE, ORDINARY
from tests.runtime.manifests.test_manifests import FORMS

ROUNDS = int(os.environ.get("HCEDGE_FUZZ_ROUNDS", 500))
SYNTAX = [
    *(mark.encode() for mark in '\0\t\n\r ",;|{}[]:\\/\ufeff\u2028é'),
    *(
        b"\xff",
        b"\xff\xfe",
        b"NaN",
        b"null",
        b"true",
        b"1e999999999999999999999",
        b"\\ud83d",
        b"\\u0000",
        b"img",
        b"../",
    ),
    *(b'"id": [', b'"label": {"a": 1}, ', b'"img": 1.5, ', b"9" * 5000, b"[" * 3000, "é".encode() * 300),
]
TEXT = [
    *INVISIBLE,
    *ORDINARY,
    *(letter for table in FONTS.values() for letter in list(table.values())[:3]),
    *("&", "&#", "&#x", "&amp;", ";", "9" * 4400, "0" * 4400, "tea", " ", "<", "Ã", "\ud83d", "\udc00", "\u202e", "\0")
    * 8,
]


def test_a_mangled_manifest_is_read_or_refused(tmp_path):
    forms, read = list(FORMS.items()), 0
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        name, form = rng.choice(forms)
        data = bytearray(form if isinstance(form, bytes) else form.encode())
        for _ in range(rng.randint(1, 4)):
            start = rng.randrange(len(data) + 1)
            data[start : start + rng.choice([0, 0, 1, 3, 40])] = rng.choice([*SYNTAX, b"", rng.randbytes(2)])
        (tmp_path / name).write_bytes(data)
        with suppress(ManifestError):
            manifest = Manifest(tmp_path / name)
            assert len(manifest) == len(manifest.truth())
            read += 1
    assert 0.05 * ROUNDS < read < 0.95 * ROUNDS


def test_any_caption_is_cleaned_to_text_that_a_tokenizer_takes():
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        parts = [
            rng.choice(TEXT) if rng.random() < 0.7 else chr(rng.randrange(0x20000)) for _ in range(rng.randint(1, 9))
        ]
        cleaned = clean("".join(parts), repair=seed % 4 > 0, unescape=seed % 3 > 0, strip_punctuation=seed % 5 == 0)
        assert cleaned.encode().decode() == " ".join(cleaned.split())
