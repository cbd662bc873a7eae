"""Replacing the model of a running server."""

import asyncio
import json
import shutil
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

from hcedge import Classifier
from hcedge.serving.service import Service
from tests.services.serving.servers import get, logged, metric, post, serving

CLIENTS = 6


def set_threshold(bundle, threshold):
    index = json.loads((bundle / "bundle.json").read_text())
    index["outputs"][0]["threshold"] = threshold
    (bundle / "bundle.json").write_text(json.dumps(index))


def test_reloads_under_load_fail_no_request_and_name_the_model_that_decided(bundle_copy, pair):
    stop, labels = threading.Event(), {}

    def client():
        answers = []
        while not stop.wait(0.1):
            answers.append(post(server, *pair))
        return answers

    with serving(bundle_copy) as server, ThreadPoolExecutor(CLIENTS) as pool:
        first = post(server, *pair).json()
        labels[first["model"]] = first["label"]
        clients = [pool.submit(client) for _ in range(CLIENTS)]
        try:
            for threshold in (0, 1):
                set_threshold(bundle_copy, threshold)
                server.process.send_signal(signal.SIGHUP)
                model = logged(server.process, "Reloaded").split()[2]
                labels[model] = 1 - threshold
                assert post(server, *pair).json()["model"] == get(server, "/health").json()["model"] == model
        finally:
            stop.set()
        responses = [response for running in clients for response in running.result()]
    assert {response.status_code for response in responses} == {200}
    assert len(labels) == 3
    assert all(labels[answer["model"]] == answer["label"] for answer in (response.json() for response in responses))


def test_a_bad_bundle_leaves_the_old_one_serving_with_its_options(bundle, bundle_copy, pair, tmp_path):
    (link := tmp_path / "current").symlink_to(bundle_copy)
    with serving(link, "--threshold", "0", "--known", tmp_path / "known") as server:
        assert post(server, pair[0], route="/v1/known", data={"text": pair[1], "label": 0}).ok
        before = post(server, *pair).json()
        assert before["model"] == Classifier(bundle, "cpu", "fp32", threshold=0).identity
        assert "differs" in get(server, "/health").json()["threshold_note"]
        for damage in (
            lambda: [path.write_bytes(bytes(path.stat().st_size)) for path in bundle_copy.rglob("*.data")],
            lambda: (bundle_copy / "bundle.json").write_text("{"),
            lambda: shutil.rmtree(bundle_copy),
        ):
            damage()
            server.process.send_signal(signal.SIGHUP)
            assert before["model"] in logged(server.process, "The reload failed")
            assert (post(server, *pair).json(), get(server, "/health").status_code) == (before, 200)
        link.unlink()
        link.symlink_to(bundle)
        server.process.send_signal(signal.SIGHUP)
        logged(server.process, "Reloaded")
        assert post(server, *pair).json() == before
        assert [metric(server, f"hcedge_{name}_total") for name in ("reloads", "failed_reloads")] == [1, 3]


def test_a_model_that_is_out_of_service_is_freed_whether_it_was_replaced_or_failed_its_warm_up(bundle, pair):
    loaded = []

    def load(*, broken=False):
        classifier = Classifier(bundle, "cpu", "fp32", threads=1)
        loaded.append(weakref.ref(classifier))
        if broken:
            classifier.decider.decide = lambda *_: 1 / 0
        return classifier

    async def run():
        service = Service(load())
        await service.model.predict(*pair)
        await service.reload(load)
        assert [alive() is not None for alive in loaded] == [False, True]
        await service.reload(lambda: load(broken=True))
        assert [alive() is not None for alive in loaded] == [False, True, False]
        assert (await service.model.predict(*pair)).error is None
        await service.model.drain()

    asyncio.run(run())
