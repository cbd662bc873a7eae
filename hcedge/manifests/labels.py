"""Turning a label as a user wrote it into 0 or 1, without guessing."""

from collections.abc import Collection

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


class LabelReader:
    """Reads one manifest's labels.

    With positive names and no negative ones, the first other name is the negative class. A second other name could be
    a grade between them or a typing mistake, so it is refused.
    """

    def __init__(self, positive: Collection[str], negative: Collection[str]) -> None:
        self._named = {_normal(name): False for name in negative} | {_normal(name): True for name in positive}
        self._awaits_negative = bool(positive) and not negative

    def read(self, value: object) -> bool:
        """Return whether the label means hateful, or raise `ValueError` with the cause."""
        if isinstance(value, list) and len(value) == 1:
            value = value[0]
        name = _normal(value)
        if self._awaits_negative and name not in self._named:
            self._named[name], self._awaits_negative = False, False
        known = self._named or _BINARY
        if name in known:
            return known[name]
        expected = f"one of {', '.join(map(repr, self._named))}" if self._named else "0, 1, true or false"
        raise ValueError(
            f"the label {value!r} is not {expected}. "
            "Name each hateful label with --positive, and each other one with --negative"
        )
