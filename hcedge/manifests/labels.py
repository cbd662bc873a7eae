"""Turning a label as a user wrote it into 0 or 1, without guessing."""

from collections.abc import Collection, Iterable, Iterator

from hcedge.errors import ManifestError

_BINARY = {
    **dict.fromkeys(("1", "true", "yes", "hateful"), True),
    **dict.fromkeys(("0", "false", "no", "not_hateful", "not hateful", "non-hateful"), False),
}


def _normal(value: object) -> str:
    """Return one spelling for each name and each number, so that 1.0, 1,00 and 1E+00 are all 1."""
    name = " ".join(str(value).split()).casefold()
    try:
        return f"{float(name.replace(',', '.')):g}"
    except ValueError:
        return name


def is_binary_name(value: object) -> bool:
    return _normal(value) in _BINARY


def read_labels(
    labels: Iterable[tuple[str, object]], positive: Collection[str], negative: Collection[str]
) -> Iterator[bool]:
    """Yield whether each of one manifest's labels means hateful. Each comes with its place, for an error message.

    With positive names and no negative ones, the first other name is the negative class. A second other name could be
    a grade between them or a typing mistake, so it is refused.
    """
    named = {_normal(name): False for name in negative} | {_normal(name): True for name in positive}
    for place, label in labels:
        if label is None:
            raise ManifestError(f"{place}: no label (name its column with --label-column if that is not `label`)")
        name = _normal(label[0] if isinstance(label, list) and len(label) == 1 else label)
        if named and all(named.values()):
            named.setdefault(name, False)
        if name not in (named or _BINARY):
            expected = f"one of {', '.join(map(repr, named))}" if named else "0, 1, true or false"
            raise ManifestError(
                f"{place}: the label {label!r} is not {expected}. "
                "Name each hateful label with --positive, and each other one with --negative"
            )
        yield (named or _BINARY)[name]
