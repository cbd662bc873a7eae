"""CLIP's vocabulary, in the form that the runtime loads."""

from functools import cache

from open_clip.tokenizer import SimpleTokenizer
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

_WORDS = r"(?i)'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"


@cache
def clip_tokenizer() -> Tokenizer:
    """CLIP's byte-pair encoding without its start and end tokens, so that no text can spell them."""
    source = SimpleTokenizer()
    vocabulary = {token: index for token, index in source.encoder.items() if index not in source.all_special_ids}
    tokenizer = Tokenizer(models.BPE(vocabulary, list(source.bpe_ranks), end_of_word_suffix="</w>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORDS), behavior="removed", invert=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    return tokenizer
