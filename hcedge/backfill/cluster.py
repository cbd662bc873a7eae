"""Joining a Ray cluster, or starting a private one."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import ray
from ray._private import node, ray_constants

from hcedge.errors import HcedgeError
from hcedge.host.machine import usable_cores


@contextmanager
def connect(address: str = "local") -> Iterator[None]:
    """Stay connected to the cluster at `address` inside the block. "local" starts one that no other machine reaches."""
    quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    local: dict[str, Any] = {"num_cpus": usable_cores(), "include_dashboard": False} if address == "local" else {}
    # For its usage report, Ray Data would keep querying a Prometheus server on this machine's port 9090.
    with _environment({"RAY_DATA_USAGE_DISABLED": "1"}), loopback_only() if local else nullcontext():
        try:
            ray.init(address, **local, **quiet)
        except Exception as error:  # Ray raises a bare Exception when a node does not start in time.
            raise HcedgeError(f"cannot connect to Ray at {address}: {error}") from error
        try:
            yield
        finally:
            ray.shutdown()


@contextmanager
def loopback_only() -> Iterator[None]:
    """Make the Ray nodes that are started inside the block listen on loopback and contact no other host.

    Ray has no option for either. Turning its cluster mode off, as it does itself on macOS, gives the first. For the
    second, its API server is not started: it queries the cloud's metadata service even with usage reporting off, and
    Ray Data does not need it.
    """
    settings = {"RAY_USAGE_STATS_ENABLED": "0", ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}
    with (
        _environment(settings),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        patch.object(node.Node, "start_api_server"),
    ):
        yield


@contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    """Set these variables inside the block. Any that Ray sets meanwhile must stay, as its authentication mode does."""
    previous = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            os.environ.pop(name, None)
        os.environ.update(previous)


def last_line(error: Exception) -> str:
    """Return the cause in one of Ray's errors, whose text begins with the worker's whole traceback."""
    return str(error).strip().splitlines()[-1]
