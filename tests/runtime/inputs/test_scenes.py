import numpy as np
import pytest

from tests.runtime.inputs.clips import clip, decoded, scene, scores, shows

pytestmark = pytest.mark.filterwarnings("ignore:.*these options")

MEME = scene(1000)


def moving(count):
    return [np.roll(scene(0), 3 * step, axis=1) for step in range(count)]


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "h264", "vp9"])
@pytest.mark.parametrize("start", [1, 38, 96])
def test_a_scene_of_three_tenths_of_a_second_is_scored_wherever_it_is(kind, start):
    frames = moving(100)
    frames[start : start + 3] = [MEME] * 3
    result = decoded(clip(kind, frames))
    assert scores(result, MEME)
    assert (result.scored[0].number, len(result.scored) <= 16) == (0, True)


def test_the_frame_that_a_clip_rests_on_is_scored_however_brief():
    assert scores(decoded(clip("GIF", [*map(scene, range(30)), MEME], [500] * 30 + [20])), MEME)


def test_a_scene_that_flickers_adds_up():
    frames = [pixels for seed in range(100) for pixels in (scene(seed), MEME)]
    assert scores(decoded(clip("GIF", [*frames, scene(0)], 20)), MEME)


def test_a_clip_that_does_not_change_is_one_frame():
    assert len(decoded(clip("h264", [MEME] * 40, g="10")).frames) == 1


@pytest.mark.parametrize(("count", "skipped"), [(16, 0), (20, 4), (90, 74)])
def test_scenes_past_the_limit_are_counted_and_repeats_are_not(count, skipped):
    result = decoded(clip("GIF", [scene(0), scene(3), *map(scene, range(count))], 400))
    assert (len(result.scored), result.skipped_scenes) == (16, skipped)


@pytest.mark.parametrize("kind", ["GIF", "h264"])
def test_ocr_gets_each_small_change_in_order_with_the_blanks_between(kind):
    def with_mark(place):
        pixels = scene(0, (384, 256)).copy()
        pixels[200:208, 12 * place : 12 * place + 6] ^= 128
        return pixels

    blank = scene(0, (384, 256))
    states = [*map(with_mark, range(20)), blank, with_mark(19)]
    result = decoded(clip(kind, states, [300] * 20 + [100, 300]))
    assert ([frame.number for frame in result.frames], result.skipped_scenes) == (list(range(22)), 0)
    assert all(map(shows, result.frames, states))


def test_moving_footage_gives_ocr_only_some_frames():
    assert len(decoded(clip("GIF", moving(30), 20)).frames) <= 12
