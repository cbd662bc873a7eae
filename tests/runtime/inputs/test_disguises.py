# ruff: noqa: RUF001
import html
import random
import string
import unicodedata

import ftfy
import pytest
import regex
from hypothesis import given
from hypothesis import strategies as st

from hcedge import Manifest
from hcedge.inputs.captions import clean

PLAIN = "I said a Quick brown fox jumps over the lazy dog, ace"


def font(capitals, small=None):
    """Map the alphabet to the letters that start at these code points."""
    letters = [chr(first + index) for first in (capitals, small or capitals) for index in range(26)]
    return dict(zip(string.ascii_uppercase + string.ascii_lowercase, letters, strict=True))


FONTS = {
    "bold": font(0x1D400, 0x1D41A),
    "italic": font(0x1D434, 0x1D44E) | {"h": "\u210e"},
    "fraktur": font(0x1D504, 0x1D51E) | {"I": "\u2111"},
    "sans bold": font(0x1D5D4, 0x1D5EE),
    "monospace": font(0x1D670, 0x1D68A),
    "wide": font(0xFF21, 0xFF41),
    "circled": font(0x24B6, 0x24D0),
    "parenthesised": font(0x1F110, 0x249C),
    "squared": font(0x1F130),
    "dark circles": font(0x1F150),
    "dark squares": font(0x1F170),
    "small capitals": {
        letter: unicodedata.lookup(f"LATIN LETTER SMALL CAPITAL {letter}") for letter in "abcdefghijklmnoprstuvwyz"
    },
    "raised": dict(zip("abcdefghijklmnoprstuvwxyz", "ᵃᵇᶜᵈᵉᶠᵍʰⁱʲᵏˡᵐⁿᵒᵖʳˢᵗᵘᵛʷˣʸᶻ", strict=True)),
    "struck through": {letter: letter + "\u0336" for letter in PLAIN},
    "Cyrillic": dict(zip("aceopxysijI", "асеорхуѕіјІ", strict=True)),
    "Greek": dict(zip("aoviI", "αονιΙ", strict=True)),
    "Armenian and phonetic": dict(zip("ouhg", "օսհɡ", strict=True)),
    "blank letters": {" ": "\u3164"},
}
INVISIBLE = "\u00ad\u034f\u180e\u200b\u200c\u200d\u200e\u200f\u202a\u2060\u2063\u2066\ufe0f\ufeff\U000e0041\U000e0100"
ORDINARY = [
    "Чай с сахаром, а у нас торт",
    "Купил iPhone, а с iPhoneом и чаем веселее",
    "Вiн п'є чай",
    "the sign says СССР and сахар",
    "Το τσάι και ο καφές, OK",
    "the α particle moved 5 μm, and πr² is ½ of Δt",
    "می\u200cخواهم چای\u200f",
    "क्\u200dष और र्\u200cया चाय",
    "അവന്\u200d ශ්\u200dරී",
    "ชา\u200bร้อน",
    "👩\u200d👩\u200d👧 ❤\ufe0f\u200d🔥 👍🏽 🤷🏽\u200d♀\ufe0f 1\ufe0f\u20e3 🇩🇪 🅱\ufe0f ℹ\ufe0f Ⓜ\ufe0f",
    "🏴\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f tea",
    "① 喝茶OK吗 葛\U000e0100 ㅋㅋ",
    "Straße, café, ılık çay, smørrebrød, trà sữa, nº 1, 1ˢᵗ, Tea™…",
    "( \u0361° \u035cʖ \u0361°) ¯\\_(ツ)_/¯",
]


def as_openai(caption):
    return " ".join(html.unescape(html.unescape(ftfy.fix_text(caption))).split()).lower()


@pytest.mark.parametrize("name", FONTS)
@pytest.mark.parametrize("repair", [True, False])
def test_a_styled_or_lookalike_alphabet_reads_as_the_plain_one(name, repair):
    assert clean(PLAIN.translate(str.maketrans(FONTS[name])), repair=repair) == PLAIN.lower()


@given(st.integers(0, 2**32))
def test_any_mix_of_disguises_reads_as_the_plain_caption(seed):
    rng = random.Random(seed)
    fonts = [FONTS["bold"], {}, *rng.sample([table for name, table in FONTS.items() if name != "raised"], 2)]
    letters = (rng.choice(fonts).get(letter, letter) for letter in PLAIN)
    disguised = "".join(letter + "".join(rng.choices(INVISIBLE, k=rng.choice([0, 0, 1, 3]))) for letter in letters)
    # A lone Greek or Cyrillic letter may be meant as one, so the last word supplies the evidence of a disguise.
    assert clean(f"{disguised} t\u0435a", repair=True) == f"{PLAIN.lower()} tea"


@pytest.mark.parametrize(
    ("disguised", "plain"),
    [
        ("t&shy;e&#8203;a and c&#1072;ke", "tea and cake"),
        ("tea \u202eekac dna\u202c please", "tea and cake please"),
        ("ча\u200bй и то\u00adрт", "чай и торт"),
        ("चा\u200bय", "चाय"),
        ("пьём чай и ждём булочки: tеa", "пьём чай и ждём булочки: tea"),
        ("cafе\u200b\u0301", "café"),
    ],
)
def test_disguises_are_found_in_entities_and_among_other_scripts(disguised, plain):
    assert clean(disguised, repair=True) == plain


@pytest.mark.parametrize("caption", ORDINARY, ids=range(len(ORDINARY)))
def test_real_writing_stays_as_openai_cleans_it(caption):
    assert clean(caption, repair=True) == as_openai(caption)


@given(st.lists(st.characters(max_codepoint=127) | st.sampled_from(["&", "&amp", "&lt;", "<", "\x1b[0m", "&#39"])))
def test_the_fast_path_gives_what_the_full_one_would(parts):
    caption = "".join(parts)
    if (expected := as_openai(caption)).isascii():
        assert clean(caption, repair=True) == expected


def test_a_plain_caption_never_reaches_ftfy(monkeypatch):
    monkeypatch.setattr(ftfy, "fix_text", None)
    assert clean("Tea & CAKE,\r\n\t100%!", repair=True) == "tea & cake, 100%!"


def test_a_numeric_entity_of_any_length_is_read():
    assert clean("&#" + "1" * 4400 + " tea", repair=True) == "\ufffd tea"
    assert clean("&amp#" + "0" * 4400 + "116;ea", repair=True) == "tea"


def test_upstream_leaves_the_entities_that_ftfy_leaves():
    assert clean("tea&not cake <3 &amp;", repair=True, unescape=False) == "tea&not cake <3 &amp;"


def test_real_captions_keep_their_tokens_unless_they_mix_scripts(data):
    captions = [meme.caption for path in data.glob("*/*.jsonl") for meme in Manifest(path) if meme.caption]
    changed = [caption for caption in captions if clean(caption, repair=True) != as_openai(caption)]
    mixed_word = regex.compile(r"\p{Latin}[\p{Cyrillic}\p{Greek}]|[\p{Cyrillic}\p{Greek}]\p{Latin}")
    assert all(map(mixed_word.search, changed))
