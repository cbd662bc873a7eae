"""Facts about the machine that hcedge runs on."""

import math
import os
import platform
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

_OWNER_ONLY = 0o700

_core_limits: list[int] = []


def cache_folder() -> Path:
    return Path(os.environ.get("HCEDGE_CACHE") or platformdirs.user_cache_dir("hcedge"))


def private_folder(name: str) -> Path:
    """Return a folder in the cache that only this user can enter. On a read-only root it is in the temp folder."""
    try:
        (folder := cache_folder() / name).mkdir(_OWNER_ONLY, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    except OSError:
        if "HCEDGE_CACHE" in os.environ:
            raise
    user = os.getuid() if hasattr(os, "getuid") else 0  # Windows gives each user a temp folder.
    (root := Path(tempfile.gettempdir(), f"hcedge-{user}")).mkdir(_OWNER_ONLY, exist_ok=True)
    if root.lstat().st_uid != user:
        raise PermissionError(f"{root} belongs to another user")
    (root / name).mkdir(exist_ok=True)
    return root / name


def cpu_name() -> str:
    with suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return f"{found[1]} ({platform.machine()})"
    return f"{platform.machine()} CPU"


def usable_cores(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """Count the cores in this process's affinity mask, up to its container's quota and any `limited_cores`."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # These are cgroup v2 and v1.
        with suppress(OSError, ValueError):  # The version is absent, or it sets no quota.
            quota, period = (int(word) for name in files for word in (cgroups / name).read_text().split())
            if quota > 0:
                cores = min(cores, max(math.floor(quota / period), 1))
    return min([cores, *_core_limits])


@contextmanager
def limited_cores(count: int | None) -> Iterator[None]:
    """Make `usable_cores` give at most `count` in the whole process. None changes nothing."""
    if count is not None and count < 1:
        raise ValueError("threads must be at least 1")
    _core_limits.append(limit := count or sys.maxsize)
    try:
        yield
    finally:
        _core_limits.remove(limit)
