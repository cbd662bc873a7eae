"""Turning a caption into windows of token ids, as the backbone's own tokenizer would."""

from tokenizers import Tokenizer

from hcedge.arrays import Tokens
from hcedge.bundle.settings import Preprocessing
from hcedge.inputs import captions

_OVERLAP_DIVISOR = 3  # Neighbouring windows share at least a third of their tokens.


def caption_windows(caption: str, tokenizer: Tokenizer, settings: Preprocessing) -> list[Tokens]:
    """Cover a caption with overlapping windows of at most the text tower's context length.

    The first window is what truncation would give, and the last one ends with the caption. Neighbours share at least a
    third of their tokens, so any phrase of up to that length is whole in one of them.

    Each window gets the backbone's start and end tokens. If the text tower is not causal, its features depend on the
    padding that it was trained with, so each window is also padded to the full context.
    """
    rules, context = settings.tokenization, settings.context_length
    cleaned = captions.clean(
        caption,
        repair=settings.repair_captions,
        unescape=settings.unescape_html,
        strip_punctuation=rules.strip_punctuation,
    )
    ids = tokenizer.encode(cleaned, add_special_tokens=False).ids
    start = [] if rules.start is None else [rules.start]
    room = context - len(start) - 1
    last = 0 if settings.long_captions == "truncate" else max(len(ids) - room, 0)
    firsts = (*range(0, last, room - room // _OVERLAP_DIVISOR), last)
    windows = [[*start, *ids[first : first + room], rules.end] for first in firsts]
    if rules.padding is None:
        return windows
    return [window + [rules.padding] * (context - len(window)) for window in windows]
