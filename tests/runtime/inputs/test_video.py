import io
import sys
from fractions import Fraction

import av
import numpy as np
import pytest

from hcedge import InputError
from hcedge.inputs import images
from tests.runtime.inputs.clips import CODECS, add_track, clip, decoded, scene, scores, shows, write_track

pytestmark = pytest.mark.filterwarnings("ignore:.*these options")

MEME, SCENES = scene(1000), [scene(seed) for seed in range(10)]
MATRICES = {
    (0, -1, 1, 0): np.rot90(MEME),
    (0, 1, -1, 0): np.rot90(MEME, -1),
    (-1, 0, 0, -1): MEME[::-1, ::-1],
    (-1, 0, 0, 1): MEME[:, ::-1],
    (1, 0, 0, -1): MEME[::-1],
    (0, 1, 1, 0): MEME.transpose(1, 0, 2),
    (0, -1, -1, 0): MEME[::-1, ::-1].transpose(1, 0, 2),
}


@pytest.mark.parametrize("kind", CODECS)
def test_a_short_video_is_scored_whole(kind):
    frames = decoded(clip(kind, SCENES[:3])).scored
    assert [frame.number for frame in frames] == [0, 1, 2]
    assert all(map(shows, frames, SCENES))


def test_a_video_is_known_by_its_content(tmp_path):
    clip("h264", [MEME], target=tmp_path / "clip")
    assert images.is_image(tmp_path / "clip")


@pytest.mark.parametrize("matrix", MATRICES, ids=str)
def test_the_whole_display_matrix_is_applied(matrix):
    a, b, c, d = (value << 16 for value in matrix)
    data = clip("h264", [MEME], adjust=lambda _, stream: stream.set_display_matrix([a, b, 0, c, d, 0, 0, 0, 1 << 30]))
    assert scores(decoded(data), MATRICES[matrix])


def test_pixels_that_are_not_square_are_stretched():
    def widen(_, stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    assert decoded(clip("h264", [MEME], adjust=widen)).frames[0].image.size == (192, 64)


@pytest.mark.parametrize("default", [0, 1])
def test_the_default_track_is_scored(default):
    with av.open(data := io.BytesIO(), "w", format="mp4") as file:
        tracks = [add_track(file, "libx264", MEME) for _ in range(2)]
        tracks[default].disposition = av.stream.Disposition.default.value
        for track, pixels in zip(tracks, SCENES, strict=False):
            write_track(file, track, [pixels], [100])
    assert scores(decoded(data.getvalue()), SCENES[default])


@pytest.mark.parametrize("kind", ["vp8", "vp9"])
def test_a_webms_alpha_is_applied(kind):
    masks = [np.where(pixels[..., :1] > 128, 255, 0).astype(np.uint8) for pixels in SCENES[:2]]
    result = decoded(clip(kind, [np.dstack([MEME, mask]) for mask in masks], **{"auto-alt-ref": "0"}))
    assert all(scores(result, np.where(mask, MEME, 128)) for mask in masks)


@pytest.mark.parametrize(("kind", "options"), [("h264", {}), ("h264", {"x264-params": "open-gop=1"}), ("vp9", {})])
@pytest.mark.parametrize("start", [95, 333, 470])
def test_a_video_past_the_budget_is_decoded_where_it_changes(kind, options, start):
    frames = [scene(0)] * 600
    frames[start : start + 10] = [MEME] * 10
    result = decoded(clip(kind, frames, 33, g="60", sc_threshold="0", **options), decoded_megapixels=25)
    assert (scores(result, MEME), result.skipped_scenes) == (True, 0)


def test_changes_that_the_budget_leaves_undecoded_are_counted():
    frames = [scene(number // 50) for number in range(600)]
    result = decoded(clip("vp9", frames, 33, g="300", keyint_min="300"), decoded_megapixels=10)
    assert (1 < len(result.scored) < 12, result.skipped_scenes > 0) == (True, True)


@pytest.mark.parametrize(
    "limit",
    [{"megapixels": 0.006}, {"clip_megapixels": 0.006}, {"side_pixels": 95}, {"decoded_frames": 9}, {"seconds": 0.8}],
    ids=str,
)
@pytest.mark.parametrize("kind", ["h264", "vp9"])
def test_each_limit_refuses_by_name(limit, kind):
    with pytest.raises(InputError, match=f"limit {next(iter(limit))}") as raised:
        decoded(clip(kind, SCENES), **limit)
    assert raised.value.code == "past_limit"


@pytest.mark.parametrize("kind", ["h264", "vp9"])
def test_a_truncated_video_is_an_error(kind, tmp_path):
    for data in (clip(kind, SCENES), clip(kind, SCENES, target=tmp_path / "clip")):
        for share in (0.1, 0.5, 0.8, 0.9):
            with pytest.raises(InputError, match="truncated"):
                decoded(data[: int(share * len(data))])


def test_only_the_codecs_of_browsers_are_decoded():
    with pytest.raises(InputError, match=r"no video in H\.264"):
        decoded(clip("ffv1", SCENES[:2]))


def test_without_the_extra_the_error_says_that_it_is_a_video(monkeypatch):
    data = clip("h264", [MEME])
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(InputError, match=r"is a video.*\[video\]") as raised:
        decoded(data)
    assert raised.value.code == "missing_extra"
