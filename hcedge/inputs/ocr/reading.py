"""From frames to a caption: detect the lines, read them, try again on those that are unread, and put them in order."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from hcedge.errors import UnreadTextError
from hcedge.inputs.frame import Frame
from hcedge.inputs.limits import Limits
from hcedge.inputs.ocr.detection import find_lines, look_closer, look_sideways, unexplained
from hcedge.inputs.ocr.legibility import has_unread_lettering
from hcedge.inputs.ocr.lines import LEGIBLE, SURE, SURELY_TEXT, Line, Recogniser
from hcedge.inputs.ocr.networks import RunGraph
from hcedge.inputs.ocr.page import Budget, Page, too_much_text
from hcedge.inputs.ocr.quads import Quad, shares_inside
from hcedge.inputs.ocr.splitting import pieces
from hcedge.inputs.ocr.transcript import Transcript

_TRIAL_LINES = 3


def read_frames(frames: Iterable[Frame], limits: Limits, run: RunGraph, recognisers: Sequence[Recogniser]) -> str:
    """The text of an upload's frames, in the order in which a viewer reads it."""
    budget, transcript, unread = Budget(limits.ocr_steps), Transcript(), []
    frames = list(frames)
    for frame in frames:
        page = Page(frame, budget)
        transcript.turn_to(page)
        boxes = transcript.not_yet_read(find_lines(page, run, transcript.has_changed))
        lines = _read_boxes(page, boxes, run, recognisers)
        if frame.scored and _may_be_turned(lines):
            turned = _read_boxes(page, transcript.not_yet_read(look_sideways(page, run)), run, recognisers)
            lines = max(lines, turned, key=_legible_characters)
        lines = transcript.add(list(map(_as_word, lines)) if len(frames) > 1 else lines)
        # A frame between scenes may be blurred, so the frames that are not scored count only as a majority.
        unread.append(has_unread_lettering(page, lines))
        if unread[-1] and frame.scored:
            raise _unread_text()
    if 2 * sum(unread) > len(unread):
        raise _unread_text()
    if len(transcript.text) > limits.caption_characters:
        raise too_much_text("caption_characters")
    return transcript.text


def _unread_text() -> UnreadTextError:
    return UnreadTextError(
        "the image has text that OCR cannot read",
        remedy="Give the caption yourself or, if the text is in another script, "
        "add a recogniser for it with `hcedge export --ocr-script`",
    )


def _may_be_turned(lines: Sequence[Line]) -> bool:
    """Whether most of the lettering is sideways or in illegible scraps. Whole unread lines are another script."""
    sure = [line for line in lines if line.box.certainty >= SURELY_TEXT]
    bad = [line.box for line in sure if line.box.is_sideways or (line.merit < LEGIBLE and not line.is_unread)]
    return 2 * sum(box.area for box in bad) > sum(line.box.area for line in sure)


def _legible_characters(lines: Sequence[Line]) -> float:
    return sum(line.confidence * len(line.text) for line in lines if line.merit >= LEGIBLE)


def _as_word(line: Line) -> Line:
    """In a clip that shows one word at a time, "I" is a mere bar, which the recogniser half takes for a digit."""
    is_bar = line.text in ("0", "1", "l", "|") and 0.5 < line.confidence < 0.95 and line.box.length < 1.05
    return replace(line, text="I", confidence=1.0) if is_bar else line


def _read_boxes(page: Page, boxes: Sequence[Quad], run: RunGraph, recognisers: Sequence[Recogniser]) -> list[Line]:
    first, *scripts = recognisers
    lines = _find_again(page, first(page, pieces(page, boxes)), run, first)
    boxes = [line.box for line in lines]
    for quarters, others in ((2, [first]), (0, scripts), (2, scripts)):
        _try_again(page, lines, boxes, quarters, others)
    return lines


def _find_again(page: Page, lines: list[Line], run: RunGraph, recogniser: Recogniser) -> list[Line]:
    """Let the detector look closer at the unread boxes.

    Lines that ran together then come apart, a pattern that passed for text is often gone, and real lettering is found
    as it was.
    """
    unread, others = [line for line in lines if line.is_unread], [line for line in lines if not line.is_unread]
    if not unread:
        return lines
    old = [line.box for line in unread]
    closer = unexplained(look_closer(page, old, run), [line.box for line in others if line.merit >= LEGIBLE])
    overlap = shares_inside(closer, old)
    same = (overlap > 0.6) & (shares_inside(old, closer).T > 0.6)
    fresh = [box for box, matches in zip(closer, same, strict=True) if not matches.any()]
    for line, shares, matches in zip(unread, overlap.T, same.T, strict=True):
        if matches.any() or not (shares > 0.5).any():
            certainty = closer[matches.argmax()].certainty if matches.any() else 0
            others.append(replace(line, box=replace(line.box, certainty=certainty)))
    return others + recogniser(page, pieces(page, fresh))


def _try_again(
    page: Page, lines: list[Line], boxes: Sequence[Quad], quarters: int, recognisers: Sequence[Recogniser]
) -> None:
    """Give unread lettering, turned, to these recognisers: first the widest lines, and the rest if that helped.

    If they read most of the page, then the lines that only seemed legible before go to them too. An upside-down or a
    Cyrillic word can pass for a Latin one.
    """

    def improve(indices: Sequence[int]) -> float:
        improved = set()
        for recogniser in recognisers:
            for index, line in zip(
                indices, recogniser(page, [boxes[i].turned(quarters) for i in indices]), strict=True
            ):
                if line.merit > max(lines[index].merit, LEGIBLE):
                    lines[index] = line
                    improved.add(index)
        return sum(boxes[index].area for index in improved)

    unread = sorted((index for index, line in enumerate(lines) if line.is_unread), key=lambda i: -boxes[i].width)
    doubtful = [index for index, line in enumerate(lines) if line.merit < SURE and not line.is_unread]
    sure_area = sum(line.box.area for line in lines if line.merit >= SURE)
    if (gained := improve(unread[:_TRIAL_LINES])) and gained + improve(unread[_TRIAL_LINES:]) > sure_area:
        improve(doubtful)
