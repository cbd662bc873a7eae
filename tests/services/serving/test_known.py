"""Moderators' decisions over HTTP."""

from hcedge import Classifier
from tests.services.serving.servers import metric, post, send


def remember(server, pair, **fields):
    return post(server, pair[0], route="/v1/known", data={"text": pair[1], **fields})


def forget(server, *ids):
    return send(server, "DELETE", "/v1/known", params={"id": ids})


def test_a_decision_holds_from_the_next_request_in_every_process_until_it_is_forgotten(server, bundle, pair):
    before, name = post(server, *pair).json(), "cases/thé 7?&"
    with Classifier(bundle, "cpu", "fp32", known=server.known) as other:
        for label in (1, 0):
            answer = remember(server, pair, label=label, id=name).json()
            assert answer == {"id": name, "label": label, "model": before["model"]}
            after = post(server, *pair).json()
            assert (after["label"], after["match"]["id"], after["score"]) == (label, name, before["score"])
            assert other.predict(*pair).match.label == label
            assert metric(server, f'hcedge_matched_total{{label="{label}"}}') >= 1
        assert forget(server, name).json() == {"id": name, "model": before["model"]}
        assert (post(server, *pair).json(), other.predict(*pair).match) == (before, None)
        assert forget(server, name).status_code == 404
        generated = other.remember(*pair, label=1)
    assert post(server, *pair).json()["match"]["id"] == remember(server, pair, label=1).json()["id"] == generated
    assert forget(server, generated).ok


def test_a_bad_decision_is_refused_and_changes_nothing(server, pair):
    refused = [remember(server, pair, label=label) for label in (None, "", "2", "yes", ["0", "1"])]
    refused += [remember(server, (b"junk", "tea"), label=1), remember(server, pair, label=1, id="")]
    refused += [forget(server), forget(server, "a", "b")]
    assert [response.status_code for response in refused] == [422] * len(refused)
    assert "match" not in post(server, *pair).json()
