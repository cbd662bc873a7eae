import io
import sys
from fractions import Fraction

import av
import numpy as np
import pytest

from hcedge import InputError
from hcedge.inputs import images
from tests.runtime.inputs.pictures import seen

pytestmark = pytest.mark.filterwarnings("ignore:.*these options")

FORMS = [("mp4", "libx264"), ("webm", "libvpx-vp9"), ("webm", "libvpx")]


def video(container="mp4", codec="libx264", durations=(20,) * 40, rotation=0, folder=None):
    """Frame N has 5 N of red in its left half. With a folder, an MP4's index comes first, as on the web."""
    target = str(folder / "clip") if folder else io.BytesIO()
    with av.open(target, "w", format=container, options={"movflags": "faststart"} if folder else {}) as file:
        stream = file.add_stream(codec, rate=50, options={"crf": "4", "b": "1M", "threads": "1"})
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.time_base = 64, 32, Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        for number, start in enumerate(np.cumsum([0, *durations[:-1]])):
            pixels = np.full((32, 64, 3), 255, np.uint8)
            pixels[:, :32] = (5 * number, 100, 50)
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts = int(start)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return (folder / "clip").read_bytes() if folder else target.getvalue()


@pytest.mark.parametrize(("container", "codec"), FORMS)
def test_frames_are_sampled_by_time_on_screen(container, codec):
    durations = [20] * 40
    durations[27] = 5000
    frames = seen(video(container, codec, durations))
    assert len(frames) == 8
    assert {0, 27} <= set(frames)
    assert max(frames) > 32
    for number, pixels in frames.items():
        assert pixels[16, 8].tolist() == pytest.approx([5 * number, 100, 50], abs=4)


def test_a_short_video_is_scored_whole_and_known_by_its_content(tmp_path):
    assert list(seen(video(durations=[100] * 3, folder=tmp_path))) == [0, 1, 2]
    assert images.is_image(tmp_path / "clip")


def test_a_phones_rotation_is_applied():
    pixels = seen(video(durations=[100], rotation=90))[0]  # A quarter turn anticlockwise takes the left to the bottom.
    assert pixels.shape == (64, 32, 3)
    assert pixels[8, 16, 0] > 240 > 10 > pixels[56, 16, 0]


@pytest.mark.parametrize(
    "limit",
    [{"megapixels": 0.002}, {"side_pixels": 63}, {"decoded_frames": 39}, {"decoded_megapixels": 0.08}],
    ids=str,
)
@pytest.mark.parametrize(("container", "codec"), FORMS[:2])
def test_the_limits_of_animations_hold(limit, container, codec):
    with pytest.raises(InputError, match=f"limit {next(iter(limit))}"):
        seen(video(container, codec), **limit)


@pytest.mark.parametrize(("container", "codec"), FORMS[:2])
def test_a_truncated_video_is_an_error(container, codec, tmp_path):
    for data in (video(container, codec), video(container, codec, folder=tmp_path)):
        for share in (0.1, 0.5, 0.8, 0.9):
            with pytest.raises(InputError, match="truncated"):
                seen(data[: int(share * len(data))])


def test_only_the_codecs_of_browsers_are_decoded():
    with pytest.raises(InputError, match=r"no video in H\.264"):
        seen(video("matroska", "ffv1", [20] * 2))


def test_without_the_extra_the_error_says_that_it_is_a_video(monkeypatch):
    data = video(durations=[20])
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(InputError, match=r"is a video.*\[video\]"):
        seen(data)
