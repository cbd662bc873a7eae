"""Talking to a terminal. Progress bars go to stderr, and show when the `hcedge` logger is at INFO."""

import logging
import sys
import unicodedata
from collections.abc import Iterable
from typing import TextIO, TypeVar

from tqdm import tqdm

log = logging.getLogger("hcedge")

_Item = TypeVar("_Item")


def progress(items: Iterable[_Item], task: str, *, total: int | None = None, unit: str = "meme") -> Iterable[_Item]:
    """Pass `items` through, showing the time left. Short work shows nothing, and a log file gets few updates."""
    terminal = sys.stderr.isatty()
    return tqdm(
        items,
        desc=task,
        total=total,
        unit=unit,
        disable=not log.isEnabledFor(logging.INFO),
        delay=1 if terminal else 5,
        mininterval=0.2 if terminal else 15,
        maxinterval=60,
        smoothing=0,  # results come in batches: the mean rate gives the steadier estimate
        leave=not terminal,
    )


def printable(text: object) -> str:
    """Spell out control and direction characters, so that users' text cannot drive a terminal."""
    return "".join(
        ascii(character)[1:-1] if unicodedata.category(character) in ("Cc", "Cf", "Cs", "Zl", "Zp") else character
        for character in str(text)
    )


def write_line(text: str, file: TextIO | None = None) -> None:
    """Print past any progress bar, by default to stderr."""
    tqdm.write("\n".join(map(printable, text.split("\n"))), file=file or sys.stderr)
