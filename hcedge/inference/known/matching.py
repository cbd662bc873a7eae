"""Deciding whether a decision applies to an upload.

A block follows a meme through edits, as long as it is the same picture with the same lettering. An allowance holds only
while nothing is added. `benchmarks/known.py` measures these limits on other memes than those they were chosen on.
"""

from hcedge.arrays import Floats
from hcedge.inference.known import format1, outline, seal
from hcedge.inference.known.evidence import BLOCKED, Evidence, Query
from hcedge.inference.known.record import Event
from hcedge.inference.known.words import MOST_MISREAD, Caption, changes

# Shares of a blocked picture's edges.
_WHOLE, _LEAST_SHOWN = 0.97, 0.5
_MOST_LOST, _MOST_ADDED = 0.1, 0.5
_MOST_COVERED = 0.03  # A watermark hides about 0.01, and another caption on the same template 0.04 or more.
_UNTOUCHED_PATCH = 0.25  # Resizing and compression change less of a patch than this, and another word changes more.
_QUIET_PATCH = 0.08  # Below this, nothing has been written over the picture.
_SAME_COLOURS = 40

# Shares of a blocked caption's trigrams. OCR drops a whole line once a crop has cut into it.
_ALL_WORDS, _MOST_WORDS, _SOME_WORDS = 0.8, 0.5, 0.15

_ALIKE_FEATURES = 0.4  # Below this cosine, shared words are a common phrase or a watermark on another picture.
_SAME_FEATURES = 0.85  # Below this cosine, an upload is not worth decoding again to compare it with a seal.


def applies(event: Event, evidence: Evidence, query: Query, cosines: Floats, *, is_likely: bool) -> bool:
    """`cosines` is [the entry's scenes, the upload's pictures].

    Laying pictures over each other takes some milliseconds, so it is done only if the words or `is_likely` suggest it.
    """
    if event.label != BLOCKED:
        return _is_unchanged(event, evidence, query, cosines)
    if evidence.outline_code is None:
        captions = (query.caption, *query.further_captions)
        return any(format1.is_copy(cosines, event.words(read=False), caption) for caption in captions)
    if evidence.needs_caption:
        captions = (query.caption, *query.further_captions)
        if not any(_says_the_same(event.words(read=False), caption) for caption in captions):
            return False
    if _is_same_file(event, query):
        return True
    known = event.words(read=query.is_read)
    kept = known.share_in(query.caption) if known.letters else 0
    # A crop takes words away and a screenshot adds some, so either caption may be a part of the other.
    shared = max(kept, query.caption.share_in(known)) if kept else 0
    if evidence.outlines is None or not (is_likely or (shared >= _MOST_WORDS and cosines.max() >= _ALIKE_FEATURES)):
        return False
    scenes, overlays = outline.unpack(evidence.outlines), []
    has_other_words = query.is_read and known.letters and query.caption.letters and shared < _SOME_WORDS
    if has_other_words and not any(picture.is_turned(scenes[0]) for picture in query.pictures()):
        return False
    for scene, row in zip(scenes, cosines, strict=True):
        # One scene proves nothing, since unrelated clips share openings and end cards. So each one must be there.
        if (overlay := _find(scene, query, row, thorough=kept >= _ALL_WORDS)) is None:
            return False
        overlays.append(overlay)
    return _has_same_lettering(event, query, overlays)


def _find(scene: outline.Outline, query: Query, cosines: Floats, *, thorough: bool) -> outline.Overlay | None:
    for row in (-cosines).argsort():
        found = query.pictures()[int(row)].overlay(scene, thorough=thorough)
        if found and found.shown >= _LEAST_SHOWN and found.lost <= _MOST_LOST and found.added <= _MOST_ADDED:
            return found
    return None


def _has_same_lettering(event: Event, query: Query, overlays: list[outline.Overlay]) -> bool:
    """The pictures are the same for the most part. The more they differ, the more the words must prove."""
    worst_patch = max(overlay.worst_patch for overlay in overlays)
    is_untouched = worst_patch <= _UNTOUCHED_PATCH
    is_identical = is_untouched and all(overlay.shown >= _WHOLE for overlay in overlays)
    if not event.words(read=True).letters and any(overlay.recoloured > _SAME_COLOURS for overlay in overlays):
        return False  # Flags and signs can differ in nothing but their colours.
    if not is_untouched and any(overlay.lost > _MOST_COVERED for overlay in overlays):
        return False
    if is_identical and any(overlay.turned for overlay in overlays):
        return True  # OCR makes nonsense of mirrored lettering.
    if not query.is_read and (given := event.words(read=False)).letters and _says_the_same(given, query.caption):
        return True
    known, lettering = event.words(read=True), query.lettering()
    if lettering is None or event.lettering is None:
        # A crop must leave some of the lettering, whether or not that can be read.
        return is_identical or (is_untouched and (lettering is None or bool(lettering.letters)))
    if not is_untouched and all(overlay.worst_inner_patch <= _UNTOUCHED_PATCH for overlay in overlays):
        # OCR mixes a watermark in a corner with the words around it.
        return known.share_in(lettering) >= _ALL_WORDS and not changes(known, lettering).swapped
    if not is_untouched:
        return _says_the_same(known, lettering)
    if not is_identical and (kept := known.share_in(lettering)) < _ALL_WORDS:
        # OCR makes nonsense of a line that a crop has cut into, so only the share of the words that are left counts.
        return kept >= _MOST_WORDS or (kept >= _SOME_WORDS and lettering.share_in(known) >= _MOST_WORDS)
    return not _has_other_small_type(known, lettering, is_quiet=worst_patch <= _QUIET_PATCH)


def _has_other_small_type(known: Caption, lettering: Caption, *, is_quiet: bool) -> bool:
    """An outline misses a change in very small type. OCR sees it, but is believed only if it is not just misreading."""
    found = changes(known, lettering)
    if max(known.share_in(lettering), lettering.share_in(known)) < _MOST_WORDS:
        return found.replaced
    return found.misread <= MOST_MISREAD and (found.swapped or (found.overwritten and is_quiet))


def _says_the_same(known: Caption, caption: Caption) -> bool:
    """Words may be added before and after, as a watermark or a screenshot adds them."""
    if not (known.read or caption.read):
        return known.letters in caption.letters
    if known.share_in(caption) < _ALL_WORDS:
        return False
    found = changes(known, caption)
    return not (found.replaced or found.reworded)


def _is_unchanged(event: Event, evidence: Evidence, query: Query, cosines: Floats) -> bool:
    """Whether the upload is an allowed meme with nothing added, either to its picture or to the words sent with it."""
    allowed = {"", *(text.replace(" ", "") for text in (event.caption, event.lettering) if text)}
    sent = query.further_captions if query.is_read else [query.caption, *query.further_captions]
    if any(caption.text.replace(" ", "") not in allowed for caption in sent):
        return False
    if evidence.sketch is not None:
        return format1.is_unchanged(evidence.sketch, event.words(read=False), query)
    if _is_same_file(event, query):
        return True
    if evidence.seal is None or cosines.max() < _SAME_FEATURES or (still := query.still()) is None:
        return False
    has_new_words = query.is_read and changes(event.words(read=True), query.caption).extended
    return not has_new_words and seal.is_intact(evidence.seal, still, is_jpeg=query.is_jpeg())


def _is_same_file(event: Event, query: Query) -> bool:
    return event.file_hash is not None and event.file_hash == query.file_hash()
