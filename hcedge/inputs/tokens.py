"""Turning a cleaned caption into windows of token ids."""

from tokenizers import Tokenizer

from hcedge.arrays import Tokens


def windows(caption: str, tokenizer: Tokenizer, context_length: int) -> list[Tokens]:
    """Cover a cleaned caption with overlapping windows, each between a start and an end token.

    The first is what truncation would give, and the last ends with the caption. Neighbours share at least a third of
    their tokens, so any phrase of up to that length is whole in one of them. The start and end tokens are the last
    two ids. The tokenizer has no spelling for them, so no caption can end itself early.
    """
    end = tokenizer.get_vocab_size(with_added_tokens=False) + 1
    tokens = tokenizer.encode(caption).ids
    room = context_length - 2
    last = max(len(tokens) - room, 0)
    return [[end - 1, *tokens[first : first + room], end] for first in (*range(0, last, room - room // 3), last)]
