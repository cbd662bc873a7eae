import logging
import re
from types import SimpleNamespace

import pytest

from hcedge.host import progress


@pytest.mark.parametrize(("batch", "in_the_body"), [(1, True), (1, False), (10, True), (10, False)])
def test_a_log_gets_the_true_rate_wherever_the_time_goes(monkeypatch, caplog, batch, in_the_body):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    caplog.set_level(logging.INFO, "hcedge")

    def items():
        for number in range(100):
            clock.now += 2 * batch * (not in_the_body and number % batch == 0)
            yield number

    for number in progress.progress(items(), "Work", total=100):
        clock.now += 2 * batch * (in_the_body and number % batch == batch - 1)
    assert 4 <= len(caplog.messages) <= 10
    assert {re.search(r"([\d.]+)s/meme", message)[1] for message in caplog.messages} == {"2.00"}
