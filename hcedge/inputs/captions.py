"""Cleaning a caption before it is tokenized."""

import html
import re
import string

# Raise this whenever a change to cleaning, disguises or windows alters the tokens of any caption.
CAPTIONS_VERSION = 1

# Printable ASCII without an HTML entity needs no repair and holds no disguise. Most captions are like that.
_NOT_PLAIN = re.compile(r"[^\t\n\r -~]|&[#\w]")
_LONG_NUMERIC_ENTITY = re.compile(r"&#0*([0-9]{1,8})[0-9]*")
_WITHOUT_PUNCTUATION = str.maketrans(dict.fromkeys(string.punctuation) | {"_": " "})


def clean(caption: str, *, repair: bool, unescape: bool = True, strip_punctuation: bool = False) -> str:
    """Put a caption in the backbone's normal form: undisguised, in lower case and with single spaces.

    Args:
        repair: Undo mojibake, curly quotes and well-formed HTML entities with ftfy.
        unescape: After the repair, also undo the entities that ftfy leaves, as OpenAI's tokenizer does.
        strip_punctuation: Remove ASCII punctuation, as SigLIP does. That also keeps a caption from spelling a special
            token such as `<eos>`, which CLIP's tokenizer prevents by having no spelling for them.
    """
    if _NOT_PLAIN.search(caption):
        caption = _repaired(caption, repair=repair, unescape=unescape)
    if strip_punctuation:
        caption = caption.translate(_WITHOUT_PUNCTUATION)
    return " ".join(caption.split()).lower()


def _repaired(caption: str, *, repair: bool, unescape: bool) -> str:
    import ftfy  # These two imports take 0.1 s, which a process that sees only plain captions is spared.

    from hcedge.inputs.disguises import undisguise

    caption = ftfy.fix_text(caption) if repair else ftfy.fixes.fix_surrogates(caption)
    if repair and unescape:
        caption = _unescape(_unescape(caption))
    return caption if caption.isascii() else undisguise(caption)


def _unescape(caption: str) -> str:
    """Python refuses to read a number of thousands of digits, and eight are already past the last code point."""
    return html.unescape(_LONG_NUMERIC_ENTITY.sub(r"&#\1", caption))
