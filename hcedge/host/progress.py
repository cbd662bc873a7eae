"""Talking to a terminal. Progress bars go to stderr, and show when the `hcedge` logger is at INFO."""

import logging
import sys
import time
import unicodedata
from collections.abc import Iterable, Iterator, Sized
from typing import TextIO, TypeVar

from tqdm import tqdm

log = logging.getLogger("hcedge")

_Item = TypeVar("_Item")


def progress(items: Iterable[_Item], task: str, *, total: int | None = None, unit: str = "meme") -> Iterable[_Item]:
    """Pass `items` through, showing the time left: as a bar on a terminal, and as an occasional line in a log."""
    if not log.isEnabledFor(logging.INFO):
        return items
    if sys.stderr.isatty():
        # Results come in batches, so every item is drawn, and the estimate comes from the mean rate.
        return tqdm(items, desc=task, total=total, unit=unit, smoothing=0, mininterval=0, miniters=1, leave=False)
    return _logged(items, task, len(items) if isinstance(items, Sized) else total, unit)


def _logged(items: Iterable[_Item], task: str, total: int | None, unit: str) -> Iterator[_Item]:
    """A line tells of the moment before the latest wait: items come in batches, and that is when one was complete."""
    started, elapsed, due = time.monotonic(), 0.0, 5.0
    for done, item in enumerate(items):
        now = time.monotonic() - started
        if done and now > due and now - elapsed > elapsed / done / 2:
            log.info("%s", tqdm.format_meter(done, total or 0, elapsed, ncols=0, prefix=task, unit=unit))
            due = now + 20
        yield item
        elapsed = time.monotonic() - started


def printable(text: object) -> str:
    """Spell out control and direction characters, so that users' text cannot drive a terminal."""
    if str(text).isprintable():
        return str(text)
    return "".join(
        ascii(character)[1:-1] if unicodedata.category(character) in ("Cc", "Cf", "Cs", "Zl", "Zp") else character
        for character in str(text)
    )


def write_line(text: str, file: TextIO | None = None) -> None:
    """Print past any progress bar, by default to stderr."""
    tqdm.write("\n".join(map(printable, text.split("\n"))), file=file or sys.stderr)
