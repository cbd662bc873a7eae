"""The backbones' vocabularies, in the form that the runtime loads."""

from functools import cache
from pathlib import Path

from huggingface_hub import hf_hub_download
from open_clip.tokenizer import SimpleTokenizer
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from hcedge.bundle.settings import Tokenization
from hcedge_export.errors import ModelError

TOKENIZER_FILE = "tokenizer.json"

_WORDS = r"(?i)'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"
# By the spelling of a vocabulary's end token, the token that pads its captions. SigLIP 2 has Gemma's vocabulary.
# The first SigLIP has T5's, and was trained to see the end token as padding although that vocabulary has a <pad>.
_SIGLIP_PADDING = {"<eos>": "<pad>", "</s>": "</s>"}
# T5's vocabularies end in 100 sentinels that the tower lacks. Their spelling needs punctuation, which is stripped.
_SPARE_TOKENS = 100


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


def siglip_tokenizer(source: Path | str, table_rows: int) -> Tokenizer:
    """Load `tokenizer.json` from a folder, or from the Hugging Face repository with this name.

    open_clip's `get_tokenizer` is not used, because it needs transformers and a `config.json` that these
    repositories lack.
    """
    try:
        path = source / TOKENIZER_FILE if isinstance(source, Path) else hf_hub_download(source, TOKENIZER_FILE)
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise ModelError(f"cannot load {TOKENIZER_FILE} from {source}: {error}") from error
    if (size := tokenizer.get_vocab_size()) > table_rows + _SPARE_TOKENS:
        raise ModelError(f"{TOKENIZER_FILE} from {source} has {size} tokens, but the text tower has {table_rows}")
    tokenizer.no_padding()
    tokenizer.no_truncation()  # a long caption is split into windows
    return tokenizer


def siglip_tokenization(tokenizer: Tokenizer) -> Tokenization:
    """SigLIP's captions have no punctuation and no start token, and are padded to the full context."""
    empty = tokenizer.encode("")
    match empty.tokens:
        case [end] if end in _SIGLIP_PADDING:
            if (padding := tokenizer.token_to_id(_SIGLIP_PADDING[end])) is not None:
                return Tokenization(start=None, end=empty.ids[0], padding=padding, strip_punctuation=True)
    raise ModelError(f"this {TOKENIZER_FILE} is not SigLIP's, which adds only {' or '.join(_SIGLIP_PADDING)} to a text")
