import asyncio
import threading

import pytest

from hcedge import AsyncClassifier, Classifier, InputError, OverloadedError


@pytest.fixture
def watched(bundle):
    """A classifier with one worker, which records its batches' captions and waits for `go`."""
    classifier = Classifier(bundle, "cpu", "fp32", threads=1)
    classifier.batches, classifier.go, score = [], threading.Event(), classifier.infer_batch

    def infer_batch(pairs):
        classifier.batches.append([caption for _, caption in pairs])
        assert classifier.go.wait(30)
        return score(pairs)

    classifier.infer_batch = infer_batch
    return classifier


async def start(front, *pairs):
    calls = [asyncio.create_task(front.predict(*pair)) for pair in pairs]
    await asyncio.sleep(0.05)
    return calls


async def running(classifier):
    while not classifier.batches:
        await asyncio.sleep(0.01)


def test_concurrent_calls_get_their_own_scores(fp32, manifest, reference_scores):
    async def run():
        async with AsyncClassifier(fp32, max_pending=len(manifest)) as front:
            return await asyncio.gather(*(front.predict(*pair) for pair in manifest.pairs()))

    assert [result.score for result in asyncio.run(run())] == pytest.approx(reference_scores, abs=1e-4)


def test_a_lone_call_starts_at_once_and_those_that_wait_share_a_batch(watched, memes):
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
    assert watched.batches == [["a"], ["b", "d", "e"]]


def test_a_bad_call_does_not_disturb_its_batch(watched, memes, reference_scores):
    async def run():
        async with AsyncClassifier(watched) as front:
            await start(front, (memes[0].image, "first"))
            await running(watched)
            calls = await start(front, (b"junk", "tea"), (memes[0].image, memes[0].caption), (7, "tea"))
            watched.go.set()
            return await asyncio.gather(*calls, return_exceptions=True)

    unreadable, good, wrong = asyncio.run(run())
    assert (type(unreadable), type(wrong), len(watched.batches[1])) == (InputError, TypeError, 3)
    assert good.score == pytest.approx(reference_scores[0], abs=1e-4)
