"""Cleaning a caption before it is tokenized."""

import html

import ftfy


def clean(caption: str, *, repair: bool) -> str:
    """CLIP's normal form: lower case with single spaces, after undoing mojibake, curly quotes and HTML entities."""
    caption = html.unescape(html.unescape(ftfy.fix_text(caption))) if repair else ftfy.fixes.fix_surrogates(caption)
    return " ".join(caption.split()).lower()
