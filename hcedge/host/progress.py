"""Writing to a terminal or a log. Progress bars go to stderr, and show when the `hcedge` logger is at INFO."""

import logging
import sys
import time
import unicodedata
from collections.abc import Iterable, Iterator, Sized
from typing import TextIO, TypeVar

from tqdm import tqdm

log = logging.getLogger("hcedge")

_Item = TypeVar("_Item")
_FIRST_LINE_SECONDS, _NEXT_LINE_SECONDS = 5.0, 20.0


def progress(items: Iterable[_Item], task: str, *, total: int | None = None, unit: str = "meme") -> Iterable[_Item]:
    """Pass `items` through, showing the time left: as a bar on a terminal, and as an occasional line in a log."""
    if not log.isEnabledFor(logging.INFO):
        return items
    if sys.stderr.isatty():
        # Results come in batches, so every item is drawn, and the estimate comes from the mean rate.
        return tqdm(items, desc=task, total=total, unit=unit, smoothing=0, mininterval=0, miniters=1, leave=False)
    return _logged(items, task, len(items) if isinstance(items, Sized) else total, unit)


def _logged(items: Iterable[_Item], task: str, total: int | None, unit: str) -> Iterator[_Item]:
    """Log a line now and then, whether the time goes into making the items or into the loop that takes them.

    Items may come in batches, and a rate taken in the middle of one would be too high. So a line waits for an item
    that took a while to arrive, and reports the moment when the item before it was finished.
    """
    started, arrived, elapsed, due = time.monotonic(), 0.0, 0.0, _FIRST_LINE_SECONDS
    for done, item in enumerate(items):
        now = time.monotonic() - started
        if done and now > due and now - arrived > elapsed / done / 2:
            log.info("%s", tqdm.format_meter(done, total or 0, elapsed, ncols=0, prefix=task, unit=unit))
            due = now + _NEXT_LINE_SECONDS
        arrived = now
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
    """Print a line without disturbing a progress bar. By default it goes to stderr."""
    tqdm.write("\n".join(map(printable, text.split("\n"))), file=file or sys.stderr)
