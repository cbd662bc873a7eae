import asyncio
import threading

import pytest

from hcedge import AsyncClassifier, Classifier, InputError, OverloadedError
from hcedge.inputs.preprocessing import Preprocessor


@pytest.fixture
def watched(bundle):
    """A classifier with one worker, which records the captions that it starts on and waits for `go`."""

    class Watched(Preprocessor):
        def prepare(self, image, caption, further, **hooks):
            classifier.started.append(caption)
            assert classifier.go.wait(30)
            return super().prepare(image, caption, **hooks)

    classifier = Classifier(bundle, "cpu", "fp32", threads=1)
    classifier.started, classifier.go = [], threading.Event()
    classifier.preprocessor = Watched(**vars(classifier.preprocessor))
    return classifier


async def start(front, *pairs):
    calls = [asyncio.create_task(front.predict(*pair)) for pair in pairs]
    await asyncio.sleep(0.05)
    return calls


async def running(classifier):
    while not classifier.started:
        await asyncio.sleep(0.01)


def test_concurrent_calls_get_their_own_scores(fp32, manifest, reference_scores):
    async def run():
        async with AsyncClassifier(fp32, max_pending=len(manifest)) as front:
            return await asyncio.gather(*(front.predict(*pair) for pair in manifest.pairs()))

    assert [result.score for result in asyncio.run(run())] == pytest.approx(reference_scores, abs=1e-4)


def test_a_lone_call_starts_at_once_and_one_that_is_cancelled_while_it_waits_never_does(watched, memes):
    async def run():
        async with AsyncClassifier(watched, max_pending=5) as front:
            calls = await start(front, (memes[0].image, "a"))
            await running(watched)
            calls += await start(front, *((memes[0].image, caption) for caption in "bcde"))
            with pytest.raises(OverloadedError):
                await front.predict(memes[0].image, "f")
            calls[0].cancel(), calls[2].cancel()
            await asyncio.sleep(0.05)
            assert front.pending == 4  # The first call has started, so it still counts.
            watched.go.set()
        assert front.pending == 0
        await asyncio.wait(calls)
        assert [call.cancelled() or call.result().views for call in calls] == [True, 1, True, 1, 1]
        with pytest.raises(ValueError, match="closed"):
            await front.predict(memes[0].image, "g")

    asyncio.run(run())
    assert watched.started == ["a", "b", "d", "e"]


def test_a_bad_call_does_not_disturb_its_batch(watched, memes, reference_scores):
    async def run():
        async with AsyncClassifier(watched) as front:
            await start(front, (memes[0].image, "first"))
            await running(watched)
            calls = await start(front, (b"junk", "tea"), (memes[0].image, memes[0].caption), (7, "tea"))
            watched.go.set()
            return await asyncio.gather(*calls, return_exceptions=True)

    unreadable, good, wrong = asyncio.run(run())
    assert (type(unreadable), type(wrong)) == (InputError, TypeError)
    assert good.score == pytest.approx(reference_scores[0], abs=1e-4)
