"""Warning when many captions are in a script that the backbone's text tower cannot read."""

import unicodedata
from collections import Counter
from collections.abc import Sequence

from hcedge.host.progress import log
from hcedge_export.model.backbone import MULTILINGUAL_BACKBONE, Backbone

_READABLE_SCRIPT = "LATIN"
_MANY_CAPTIONS = 0.1


def warn_of_unreadable_scripts(captions: Sequence[str], backbone: Backbone) -> None:
    """A CLIP text tower encodes any text without an error, but its features say little outside the Latin script."""
    if backbone.spec.architecture.multilingual:
        return
    scripts = Counter(filter(None, map(main_script, captions)))
    with_letters = scripts.total()
    del scripts[_READABLE_SCRIPT]
    if scripts and scripts.total() >= _MANY_CAPTIONS * with_letters:
        ((commonest, _),) = scripts.most_common(1)
        log.warning(
            "%d of %d captions are in a script that %s cannot read, most often %s. The model will learn little from "
            "their words. To use them, train with --backbone %s",
            scripts.total(),
            with_letters,
            backbone.spec.name,
            "Chinese characters" if commonest == "CJK" else commonest.title(),
            MULTILINGUAL_BACKBONE,
        )


def main_script(caption: str) -> str | None:
    """Return the script that most of a caption's letters are in, as the first word of their Unicode names."""
    letters = filter(str.isalpha, unicodedata.normalize("NFKC", caption))
    scripts = Counter(unicodedata.name(letter, "UNKNOWN").partition(" ")[0] for letter in letters)
    return scripts.most_common(1)[0][0] if scripts else None
