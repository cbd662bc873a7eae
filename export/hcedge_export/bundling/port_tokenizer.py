"""A `tokenizer.json` that cleans, frames and truncates a caption by itself, in any binding of the tokenizers library.

The format can replace fixed patterns, so each replacement is learned by asking hcedge's own cleaning about it. What
depends on the rest of the caption cannot be written this way, and docs/porting.md lists it.
"""

import string
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Any

import msgspec
import regex
from tokenizers import Tokenizer

from hcedge.bundle.settings import Preprocessing
from hcedge.inputs import captions

_Section = dict[str, Any]

_ENTITIES = ("&amp;", "&lt;", "&gt;", "&quot;", "&apos;", "&nbsp;", "&#39;", "&#039;", "&#x27;")
_INVISIBLE = regex.compile(r"\p{Default_Ignorable_Code_Point}")
# These are the characters that cleaning may change wherever they stand: those with a compatibility form, controls,
# quotes, spaces, and the blocks of small capitals, enclosed letters, strike-throughs and blank Braille.
_CHANGEABLE = regex.compile(
    r"(?V1)[[\P{dt=none}--\p{dt=canonical}]\p{Cc}\p{Cf}\p{P}\p{Z}\p{Default_Ignorable_Code_Point}"
    r"\u0250-\u0338\u1d00-\u1d22\u2800\ua730-\ua7af\U0001f110-\U0001f189]"
)
# The library lowers each letter alone, where Python gives a sigma at the end of a word its own form.
_FINAL_SIGMA = r"(?<=\p{L})\x{3a3}(?!\p{L})", "\N{GREEK SMALL LETTER FINAL SIGMA}"


def port_tokenizer(tokenizer: Tokenizer, settings: Preprocessing) -> tuple[bytes, bytes]:
    """Return the bytes of `tokenizer.json`, and those of the sections which turn it back into `tokenizer`."""
    plain, rules, context = msgspec.json.decode(tokenizer.to_str()), settings.tokenization, settings.context_length
    if (merges := plain["model"].get("merges")) and not any(" " in part for pair in merges for part in pair):
        plain["model"]["merges"] = list(map(" ".join, merges))  # Bindings before 0.20 read only this spelling.
    clean, steps = _cleaning(settings.repair_captions, settings.unescape_html, rules.strip_punctuation)
    changes: _Section = {
        # The library looks for these before it cleans, so a caption could spell one that cleaning would have removed.
        "added_tokens": [token for token in plain["added_tokens"] if clean(token["content"]) == token["content"]],
        "normalizer": {"type": "Sequence", "normalizers": [*steps, *filter(None, [plain["normalizer"]])]},
        "truncation": {"max_length": context, "direction": "Right", "strategy": "LongestFirst", "stride": 0},
    }
    if rules.start is not None:
        start, end = ["<|startoftext|>", rules.start], ["<|endoftext|>", rules.end]
        changes["post_processor"] = {"type": "BertProcessing", "cls": start, "sep": end}
    if rules.padding is not None:
        token = {"pad_id": rules.padding, "pad_type_id": 0, "pad_token": tokenizer.id_to_token(rules.padding)}
        changes["padding"] = {"strategy": {"Fixed": context}, "direction": "Right", **token}
    return msgspec.json.encode(plain | changes), msgspec.json.encode({key: plain[key] for key in changes})


@cache  # Asking about some thousands of characters takes a second.
def _cleaning(repair: bool, unescape: bool, strip_punctuation: bool) -> tuple[Callable[[str], str], list[_Section]]:
    clean = partial(captions.clean, repair=repair, unescape=unescape, strip_punctuation=strip_punctuation)
    return clean, list(_steps(clean, composes=repair))


def _steps(clean: Callable[[str], str], *, composes: bool) -> Iterator[_Section]:
    for entity in _ENTITIES:
        yield from _replacements(clean, [entity])
    invisible = [
        character for character in _changeable() if _INVISIBLE.match(character) and not _alone(clean, character)
    ]
    yield from _replacements(clean, sorted({*_changeable(), *string.punctuation}.difference(invisible)))
    # Emoji and many scripts give invisible characters a meaning, so they go only where there is ASCII on both sides.
    yield _replace(rf"(?<![^\x00-\x7f]){_one_of(invisible)}+(?![^\x00-\x7f])", "")
    if composes:
        yield {"type": "NFC"}
    yield _replace(*_FINAL_SIGMA)
    yield {"type": "Lowercase"}
    yield _replace(" +", " ")
    yield {"type": "Strip", "strip_left": True, "strip_right": True}


def _replacements(clean: Callable[[str], str], texts: Iterable[str]) -> Iterator[_Section]:
    """Yield one step for all the texts that cleaning turns into the same thing. A longer text must come alone."""
    groups = defaultdict[str, list[str]](list)
    for text in texts:
        if (cleaned := _alone(clean, text)) != text.lower():
            groups[cleaned].append(text)
    for cleaned, group in groups.items():
        yield _replace(_one_of(group) if len(group[0]) == 1 else group[0], cleaned)


def _alone(clean: Callable[[str], str], text: str) -> str:
    """Clean a text between digits, which keep a space from being trimmed and belong to no script."""
    return clean(f"0{text}0")[1:-1]


@cache
def _changeable() -> list[str]:
    characters = _CHANGEABLE.findall("".join(map(chr, range(sys.maxunicode + 1))))
    return [character for character in characters if unicodedata.category(character) != "Cn"]


def _one_of(characters: Iterable[str]) -> str:
    return "[" + "".join(rf"\x{{{ord(character):x}}}" for character in characters) + "]"


def _replace(pattern: str, content: str) -> _Section:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}
