"""Deciding where the actors run. That Ray counts a GPU does not mean that hcedge can use it, so each node is asked."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from ray.exceptions import RayError

from hcedge.backends.devices import Request, parse_device
from hcedge.backends.request import CPU_KINDS
from hcedge.backends.survey import best_device
from hcedge.backfill.cluster import last_line
from hcedge.errors import DeviceError, MissingExtraError, UnavailableError
from hcedge.host.progress import log

NODE_ID = "ray.io/node-id"

_GPU_KINDS = ("tensorrt", "cuda")
_ANSWER_SECONDS = 60  # How long the other nodes have after the first has answered. Another job may hold their GPUs.


@dataclass(frozen=True)
class Node:
    """A node of the cluster. `obstacle` says why hcedge cannot use its GPUs, if that is so."""

    id: str
    address: str
    cores: int
    gpus: int
    obstacle: str | None = None


@dataclass(frozen=True)
class Placement:
    """The device that the actors open, what each one claims from Ray, and how many fit."""

    device: str
    cores: int
    gpus: int
    actors: int
    labels: dict[str, str] = field(default_factory=dict)
    """Ray's label selector, which keeps actors off the nodes whose GPUs they cannot use."""


def place(request: Request, device: str) -> Placement:
    """Survey the connected cluster, and choose where to run."""
    kind = parse_device(device)[0]
    nodes = [_describe(node) for node in ray.nodes() if node["Alive"]]
    return choose(nodes if kind in CPU_KINDS else _surveyed(nodes, request, kind), kind, request.threads)


def choose(nodes: Sequence[Node], kind: str, threads: int | None) -> Placement:
    """Put an actor on each GPU that hcedge can use. If there is none, "auto" puts one on each core."""
    usable = [node for node in nodes if node.gpus and node.cores and not node.obstacle and kind not in CPU_KINDS]
    unusable = [node for node in nodes if node.obstacle]
    reasons = "".join(f"\n  {node.address}: {node.obstacle}" for node in unusable)
    if not usable and kind in _GPU_KINDS:
        raise UnavailableError(f"no node of the Ray cluster has a GPU that can run {kind}{reasons}")
    if unusable:
        outcome = "those nodes get no actors" if usable else "the actors run on the CPU"
        log.warning("hcedge cannot use the GPUs of %d of the nodes, so %s:%s", len(unusable), outcome, reasons)
    if usable:
        # Decoding is the slower part, so the GPUs share out all of their node's cores.
        cores = threads or max(min(node.cores // node.gpus for node in usable), 1)
        labels = {NODE_ID: f"!in({','.join(node.id for node in unusable)})"} if unusable else {}
        placement = Placement(kind, cores, 1, sum(min(node.gpus, node.cores // cores) for node in usable), labels)
    else:
        cores = threads or 1
        placement = Placement(
            kind if kind in CPU_KINDS else "cpu", cores, 0, sum(node.cores // cores for node in nodes)
        )
    if not placement.actors:
        raise DeviceError(f"no node of the Ray cluster has room for an actor with {cores} cores")
    return placement


def _describe(node: dict[str, Any]) -> Node:
    cores, gpus = (int(node["Resources"].get(resource, 0)) for resource in ("CPU", "GPU"))
    return Node(node["NodeID"], node["NodeManagerAddress"], cores, gpus)


def _surveyed(nodes: Sequence[Node], request: Request, kind: str) -> list[Node]:
    """Return the nodes with their obstacles. One that does not answer in time is taken to be usable."""
    ask = ray.remote(_obstacle)
    asked = {
        node: ask.options(num_cpus=0, num_gpus=1, label_selector={NODE_ID: node.id}).remote(request, kind)
        for node in nodes
        if node.gpus
    }
    if not asked:
        return list(nodes)
    tasks = list(asked.values())
    ray.wait(tasks)
    answered, late = ray.wait(tasks, num_returns=len(tasks), timeout=_ANSWER_SECONDS)
    for task in late:
        ray.cancel(task)
    try:
        obstacles = dict(zip(answered, ray.get(answered), strict=True))
    except RayError as error:
        raise DeviceError(f"a worker could not test its GPU: {last_line(error)}") from error
    return [replace(node, obstacle=obstacles.get(asked[node])) if node in asked else node for node in nodes]


def _obstacle(request: Request, kind: str) -> str | None:
    """Run on a worker that holds a GPU. As in a single process, a GPU that is present and fails is an error."""
    reasons = []
    for candidate in _GPU_KINDS if kind == "auto" else (kind,):
        try:
            request.variants(candidate)
            best_device(candidate)
        except (UnavailableError, MissingExtraError) as error:
            reasons.append(f"Not {candidate}: {error}.")
        else:
            return None
    return " ".join(reasons)
