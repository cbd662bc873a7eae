"""Files of format 1, which keep a meme's features and caption, and neither its outline nor its file's hash.

Their entries cannot be laid over an upload, so they are matched by their features, and less surely than later ones.
"""

import sqlite3
from collections.abc import Sequence

import numpy as np
from PIL import Image

from hcedge.arrays import Floats, Pixels
from hcedge.inference.known.codes import random_signs
from hcedge.inference.known.evidence import Query, decode
from hcedge.inference.known.words import MOST_MISREAD, Caption, changes

# Each of today's tables, as a query of format 1's one table.
_TABLES = {
    "history": """SELECT number, CASE label WHEN 1 THEN 'blocked' ELSE 'allowed' END AS action, id,
        NULL AS moderator, NULL AS reason, NULL AS source, NULL AS file_hash, NULL AS pdq,
        CASE WHEN NOT caption_read THEN caption END AS caption, CASE WHEN caption_read THEN caption END AS lettering,
        lower(hex(code)) AS meme, decided_at AS time, (SELECT uuid FROM space) || '-' || number AS uid, NULL AS ended_by
        FROM decisions""",
    "evidence": """SELECT number, features, NULL AS outline_code, NULL AS outlines, 0 AS needs_caption, NULL AS seal,
        sketch FROM decisions""",
    "hashes": "SELECT 0 AS kind, number, code FROM decisions INDEXED BY codes",
}

# The least cosine between two pictures. The less the captions prove, the more the pictures must.
_PICTURE_LIMIT = 0.45
_PICTURE_LIMIT_WITH_FEW_WORDS = 0.75
_PICTURE_LIMIT_WITHOUT_WORDS = 0.9
_FEW_TRIGRAMS = 8
# A crop only loses words and a screenshot only adds them, so most of the shorter caption must be in the longer one.
_SHARED_OF_SHORTER = 0.7
_KEPT_WHEN_READ, _KEPT_WHEN_GIVEN = 0.25, 0.5

_REGIONS, _CELLS, _PROJECTIONS = 7, 8, 16
SKETCH_SHAPE = (_REGIONS**2, _PROJECTIONS)
# The largest change in any region of a sketch, in levels of 255. Saving a JPEG again changes a region by about 1.
_SAME_PICTURE, _IDENTICAL_PICTURE = 3.0, 1.0


def present(database: sqlite3.Connection) -> None:
    """Let this connection read the file as one of today's format, without changing it."""
    for name, query in _TABLES.items():
        database.execute(f"CREATE TEMP VIEW {name} AS {query}")


def migrate(database: sqlite3.Connection, schema: Sequence[str]) -> None:
    for statement in (*schema, *(f"INSERT INTO {name} {query}" for name, query in _TABLES.items())):
        database.execute(statement)
    database.execute("DROP TABLE decisions")


def is_copy(cosines: Floats, known: Caption, caption: Caption) -> bool:
    """`cosines` is [the blocked meme's frames, the upload's pictures]. Every frame must have its like."""
    similarity = cosines.max(axis=1).min()
    if not known.letters:
        # Words that OCR read are part of the picture, so the picture's limit judges them.
        return bool(similarity >= _PICTURE_LIMIT_WITHOUT_WORDS) and (caption.read or not caption.letters)
    few = len(known.trigrams & caption.trigrams) < _FEW_TRIGRAMS
    return bool(similarity >= (_PICTURE_LIMIT_WITH_FEW_WORDS if few else _PICTURE_LIMIT)) and _agree(known, caption)


def is_unchanged(sketch: bytes, known: Caption, query: Query) -> bool:
    """Whether each of the upload's pictures is an allowed one, and its words are the same."""
    differences = _sketch(query.meme.pixels)[:, None] - decode(sketch, *SKETCH_SHAPE)
    change = np.sqrt(np.square(differences).mean(axis=3)).max(axis=2).min(axis=1).max()
    if known.text.replace(" ", "") == query.caption.text.replace(" ", "") and not query.meme.unread:
        return bool(change <= _SAME_PICTURE)
    # OCR seldom spells a caption as its transcription does.
    is_misread = query.is_read and _agree(known, query.caption) and not changes(known, query.caption).extended
    return bool(change <= _IDENTICAL_PICTURE) and is_misread


def _agree(known: Caption, caption: Caption) -> bool:
    kept = known.share_in(caption)
    if not caption.letters or max(kept, caption.share_in(known)) < _SHARED_OF_SHORTER:
        return False
    enough = _KEPT_WHEN_READ if known.read or caption.read else _KEPT_WHEN_GIVEN
    if kept < enough:
        return False
    found = changes(known, caption)
    if not (known.read or caption.read):
        return not found.replaced
    return not (found.swapped or found.overwritten) or found.misread > MOST_MISREAD


def _sketch(pixels: Pixels) -> Floats:
    """A few random projections of each region of each picture, as [pictures, regions, projections]."""
    small = [Image.fromarray(picture).resize((_REGIONS * _CELLS,) * 2, Image.Resampling.BOX) for picture in pixels]
    grid = np.array(list(map(np.asarray, small)), np.float32).reshape(-1, _REGIONS, _CELLS, _REGIONS, _CELLS, 3)
    values = grid.swapaxes(2, 3).reshape(len(pixels), _REGIONS**2, -1)
    return np.asarray(values @ random_signs(values.shape[2], _PROJECTIONS) / values.shape[2] ** 0.5)
