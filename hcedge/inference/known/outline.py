"""Telling whether two pictures are the same one, by laying one over the other.

The image tower's features say that two pictures are alike, and so are any two memes on one template. An outline says
where a picture's edges are, the edges of its lettering included, so it tells such memes apart without reading them.

A span is where a copy starts and ends along one axis, as shares of the known picture. (0, 1) means no crop.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from PIL import Image

from hcedge.arrays import Floats, Pixels
from hcedge.bundle.baseline import unit_length
from hcedge.host.forks import no_forks
from hcedge.inference.known.codes import CODE_BITS, random_signs

# These five define what is stored, so a change to them needs a new format.
_SIDE = 96
_COLOUR_SIDE = 8
_EDGE_LEVELS = 5  # A point is on an edge if it is this much lighter or darker than its surroundings, out of 255.
_SURROUNDINGS = 2.5  # The standard deviation of the blur, in points.
_CODED_FREQUENCIES = 12

_FAINT, _STRONG = 0.2, 3  # An edge is lost below the first multiple of `_EDGE_LEVELS`, and is new above the second.
_LEAST_EDGES = 100  # A picture with fewer points on an edge is blank.
_RIM = 2  # This many points along the border depend on what a crop has cut away.
_PATCH = 7  # The side of the square in which changes are counted, which is about that of a short word.
_FROM_CENTRE = np.abs((np.arange(_SIDE) + 0.5) / _SIDE - 0.5)
_NEAR_TOP_OR_BOTTOM, _OFF_CENTRE = _FROM_CENTRE > 0.35, _FROM_CENTRE > 0.02

_INSETS = np.arange(-7, 6) / 28  # A side of a copy lies inside the known picture after a crop, and outside with a band.
_SEARCH_SIDE = 24
_REFINING_STEPS = 8
_SETTLED = 0.05 / _SIDE
_UNRELATED, _ALIGNED = 0.35, 0.7  # Between these correlations, a better overlay is searched for.
_WHOLE = np.array([[0.0, 1.0]])


@dataclass(frozen=True)
class Outline:
    """What is kept of a blocked picture."""

    edges: Floats
    """[side, side], with 1 on the light side of an edge, -1 on its dark side, and 0 elsewhere."""
    colours: Floats
    """[2, side, side], the blue and red chroma of a much coarser grid."""

    @property
    def is_blank(self) -> bool:
        return bool(np.count_nonzero(self.edges) < _LEAST_EDGES)


def pack(outlines: Sequence[Outline]) -> bytes:
    return zlib.compress(np.array([np.append(one.edges, one.colours) for one in outlines], np.int8).tobytes())


def unpack(data: bytes) -> list[Outline]:
    rows = np.frombuffer(zlib.decompress(data), np.int8).reshape(-1, _SIDE**2 + 2 * _COLOUR_SIDE**2).astype(np.float32)
    return [Outline(row[: _SIDE**2].reshape(_SIDE, -1), row[_SIDE**2 :].reshape(2, _COLOUR_SIDE, -1)) for row in rows]


@dataclass(frozen=True)
class Overlay:
    """How a picture differs from a known one."""

    shown: float
    """The share of the known picture's edges that is left after any crop."""
    lost: float
    """The share of those that the picture lacks."""
    added: float
    """The picture's new edges, as a share of the same."""
    worst_patch: float
    """The largest share of the points in one patch whose edge is lost or new."""
    worst_inner_patch: float
    """The same, leaving out the corners where watermarks go."""
    recoloured: float
    """The largest change in the chroma of a region, out of 255. It is 0 if either picture is grey."""
    turned: bool


class Picture:
    """One of an upload's pictures. Its products run on BLAS's threads, and a fork during one would never return."""

    def __init__(self, pixels: Pixels) -> None:
        self._image = Image.fromarray(pixels)
        self._grey = self._image.convert("L")
        self._small = np.asarray(self._grey.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR), np.float32)
        self._turns: Floats | None = None

    @no_forks()
    def outline(self) -> Outline:
        return Outline(np.sign(np.trunc(_contrast(self._small))), self._chroma())

    @no_forks()
    def projections(self) -> Floats:
        """Project the sizes of the low spatial frequencies. A mirror keeps them, and a quarter turn transposes them."""
        sizes = np.abs(_cosines() @ self._small @ _cosines().T) ** 0.5
        parts = (sizes + sizes.T, np.abs(sizes - sizes.T))
        upper = np.concatenate([part[~np.tri(len(part), dtype=bool)] - part.mean() for part in parts])
        return unit_length(upper @ random_signs(len(upper), CODE_BITS))

    @no_forks()
    def is_turned(self, known: Outline) -> bool:
        """Whether the known picture fits best when turned or mirrored. This is much quicker than `overlay`."""
        correlations = self._correlations(known)
        return bool(correlations.argmax() and correlations.max() > _UNRELATED)

    @no_forks()
    def overlay(self, known: Outline, *, thorough: bool = False) -> Overlay | None:
        """Find the orientation and the crop that fit best. The result is None if the pictures have little in common.

        Crops are searched for in the likeliest orientation, or in all eight if `thorough` and that one fails.
        """
        edges, correlations = self._soft_edges(), self._correlations(known)
        turn = int(correlations.argmax()) if self.is_turned(known) else 0
        spans = np.repeat(_WHOLE, 2, axis=0)
        if correlations[turn] < _ALIGNED:
            spans, correlation = _search(_turn(known.edges, turn), edges)
            if thorough and correlation < _ALIGNED:
                searches = [_search(_turn(known.edges, turn), edges) for turn in range(8)]
                turn = int(np.argmax([correlation for _, correlation in searches]))
                spans, correlation = searches[turn]
            if correlation < _UNRELATED:
                return None
            spans = _refine(_turn(known.edges, turn), edges, spans, _SIDE // 2)
        turned = Outline(_turn(known.edges, turn), _turn(known.colours, turn))
        return self._differences(turned, _refine(turned.edges, edges, spans, _SIDE), turned=bool(turn))

    def _soft_edges(self) -> Floats:
        return (_contrast(self._small) / 2).clip(-1, 1)

    def _correlations(self, known: Outline) -> Floats:
        """Correlate with each form of the known picture, by turning this one back."""
        if self._turns is None:
            edges = unit_length(self._soft_edges().ravel()).reshape(_SIDE, _SIDE)
            self._turns = np.array([_turn(edges, turn if turn >= 4 else -turn % 4).ravel() for turn in range(8)])
        return self._turns @ unit_length(known.edges.ravel())

    def _differences(self, known: Outline, spans: Floats, *, turned: bool) -> Overlay:
        inner = _inside(spans, _SIDE) @ _band(_RIM) > 2 * _RIM
        shown = np.outer(*inner)
        contrast = _contrast(_moved(np.asarray(self._grey, np.float32), spans, _SIDE))
        edges, agreement = shown & (known.edges != 0), known.edges * contrast
        lost, added = edges & (agreement < _FAINT), shown & (np.abs(contrast) > _STRONG) & (agreement <= 0)
        patches = _band(_PATCH // 2) @ (lost | added).astype(np.float32) @ _band(_PATCH // 2)
        colours = _moved(self._chroma(), spans, _COLOUR_SIDE)
        in_colour = min(np.abs(colours).max(), np.abs(known.colours).max()) > _EDGE_LEVELS
        count = max(int(edges.sum()), 1)
        return Overlay(
            shown=count / max(int(np.count_nonzero(known.edges[_RIM:-_RIM, _RIM:-_RIM])), _LEAST_EDGES),
            lost=int(lost.sum()) / count,
            added=int(added.sum()) / count,
            worst_patch=float(patches.max()) / _PATCH**2,
            worst_inner_patch=float(patches[~np.outer(_NEAR_TOP_OR_BOTTOM, _OFF_CENTRE)].max()) / _PATCH**2,
            recoloured=float(
                (np.abs(colours - known.colours) * np.outer(*_inside(spans, _COLOUR_SIDE))).max() * in_colour
            ),
            turned=turned,
        )

    def _chroma(self) -> Floats:
        small = self._image.resize((_COLOUR_SIDE, _COLOUR_SIDE), Image.Resampling.BOX).convert("YCbCr")
        return np.asarray(small, np.float32).transpose(2, 0, 1)[1:] - 128


def _search(known: Floats, edges: Floats) -> tuple[Floats, float]:
    """Try each span of the rows with each span of the columns, and return the pair that correlates best.

    With K for the known outline, E for the other, and R and C for the resampling of rows and columns, the correlation
    is <K, R E C'> = <K C, R E>. So one matrix product gives it for all pairs.
    """
    known, edges = _pooled(known, _SEARCH_SIDE), _pooled(edges, _SEARCH_SIDE)
    spans, inside, resampling, coverage = _all_spans()
    moved = resampling @ edges
    products = moved.reshape(len(spans), -1) @ (known @ resampling).reshape(len(spans), -1).T
    energies = (inside @ known**2 @ inside.T) * (np.einsum("srx,srx->sx", moved, moved) @ coverage)
    correlations = products / np.sqrt(energies + 1e-6)
    return spans[list(np.unravel_index(correlations.argmax(), correlations.shape))], float(correlations.max())


def _refine(known: Floats, edges: Floats, spans: Floats, side: int) -> Floats:
    """Move the four sides by Gauss-Newton steps on the squared difference, as Lucas and Kanade do."""
    known, edges = _pooled(known, side), _pooled(edges, side)
    for _ in range(_REFINING_STEPS):
        moved, inside = _moved(edges, spans, side), np.outer(*_inside(spans, side))
        down, across = np.array(np.gradient(moved)) * inside * side
        row, column = _positions(spans, side)
        slopes = np.array([down * (1 - row[:, None]), down * row[:, None], across * (1 - column), across * column])
        slopes = slopes.reshape(4, -1)
        step = np.linalg.solve(slopes @ slopes.T + np.eye(4), slopes @ (moved - known).ravel())
        # A central difference understates the slope of a thin line, so a whole step would overshoot.
        spans = spans + (0.6 * step).clip(-1 / side, 1 / side).reshape(2, 2)
        if np.abs(step).max() < _SETTLED:
            break
    return spans


def _moved(values: Floats, spans: Floats, side: int) -> Floats:
    """Resample the last two axes of a copy to where they lie in the known picture."""
    rows, columns = _resampling(spans, side, values.shape[-1])
    return np.asarray(rows @ values @ columns.T)


def _positions(spans: Floats, points: int) -> Floats:
    """Return where the known picture's points lie in a copy with each span, which is from 0 to 1 inside it."""
    return (((np.arange(points) + 0.5) / points - spans[:, :1]) / np.diff(spans)).astype(np.float32)


def _inside(spans: Floats, points: int) -> Floats:
    return np.asarray((np.abs(_positions(spans, points) - 0.5) <= 0.5).astype(np.float32))


def _resampling(spans: Floats, points: int, source_points: int) -> Floats:
    """Return [spans, points, source points], the weights of a triangle filter that repeats the border."""
    centres = (_positions(spans, points) * source_points - 0.5).clip(0, source_points - 1)
    widths = np.maximum(source_points / points / np.diff(spans), 1).astype(np.float32)[..., None]
    weights = np.maximum(1 - np.abs(centres[..., None] - np.arange(source_points, dtype=np.float32)) / widths, 0)
    return np.asarray(weights / weights.sum(axis=2, keepdims=True))


def _contrast(grey: Floats) -> Floats:
    """Return how much lighter than its surroundings each point is, in units of the faintest edge."""
    return np.asarray((grey - _blur() @ grey @ _blur().T) / _EDGE_LEVELS)


def _turn(values: Floats, turn: int) -> Floats:
    """Return one of the eight turned and mirrored forms of the last two axes. Form 0 is unchanged."""
    return np.ascontiguousarray(np.rot90(values[..., ::-1] if turn >= 4 else values, turn, (-2, -1)))


def _pooled(edges: Floats, side: int) -> Floats:
    return edges if side == _SIDE else _pooling(side) @ edges @ _pooling(side).T


@cache
def _pooling(side: int) -> Floats:
    return np.asarray(_resampling(_WHOLE, side, _SIDE)[0])


@cache
def _all_spans() -> tuple[Floats, Floats, Floats, Floats]:
    spans = np.array([(start, 1 - end) for start in _INSETS for end in _INSETS])
    inside = _inside(spans, _SEARCH_SIDE)
    resampling = _resampling(spans, _SEARCH_SIDE, _SEARCH_SIDE) * inside[..., None]
    return spans, inside, resampling, resampling.sum(axis=1).T


@cache
def _band(reach: int) -> Floats:
    return (np.abs(np.subtract.outer(np.arange(_SIDE), np.arange(_SIDE))) <= reach).astype(np.float32)


@cache
def _blur() -> Floats:
    """A Gaussian whose tails are cut off, because subnormal numbers would make the products many times slower."""
    offsets = np.subtract.outer(np.arange(_SIDE), np.arange(_SIDE))
    weights = np.exp(-0.5 * (offsets / _SURROUNDINGS) ** 2) * _band(round(4 * _SURROUNDINGS))
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)


@cache
def _cosines() -> Floats:
    """The lowest rows of the discrete cosine transform, weighted so that a photograph's are about equally large."""
    frequencies = np.arange(_CODED_FREQUENCIES)[:, None]
    waves = np.cos(np.pi * frequencies * (np.arange(_SIDE) + 0.5) / _SIDE)
    return np.asarray(waves * (frequencies + 1) ** 0.75, np.float32)
