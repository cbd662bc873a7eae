"""Joining a Ray cluster, or starting a private one."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import ray
from ray._private import node, ray_constants

from hcedge.errors import HcedgeError
from hcedge.host.machine import usable_cores


@contextmanager
def connect(address: str = "local") -> Iterator[None]:
    """Be connected to the cluster at `address`. "local" starts one that only this machine can reach."""
    quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        if address == "local":
            with loopback_only():
                ray.init(address, num_cpus=usable_cores(), include_dashboard=False, **quiet)
        else:
            ray.init(address, **quiet)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise HcedgeError(f"cannot connect to Ray at {address}: {error}") from error
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def loopback_only() -> Iterator[None]:
    """Ray nodes that are started inside listen on loopback, and make no request of any other host.

    Ray has no option for either. The first is how it runs on macOS. Its API server asks the cloud's metadata service
    where it is even with usage reporting off, and Ray Data does not need that server, so it is not started.
    """
    settings = {"RAY_USAGE_STATS_ENABLED": "0", ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}
    with (
        patch.dict(os.environ, settings),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        patch.object(node.Node, "start_api_server"),
    ):
        yield
