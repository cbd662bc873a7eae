"""Facts about the machine that hcedge runs on."""

import math
import os
import platform
import re
from contextlib import suppress
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return Path(os.environ.get("HCEDGE_CACHE") or platformdirs.user_cache_dir("hcedge"))


def cpu_name() -> str:
    with suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return f"{found[1]} ({platform.machine()})"
    return f"{platform.machine()} CPU"


def usable_cores(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores in this process's affinity mask, or fewer if its container's quota is smaller."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2, v1
        with suppress(OSError, ValueError):  # no such version, or no quota
            quota, period = (int(word) for name in files for word in (cgroups / name).read_text().split())
            if quota > 0:
                cores = min(cores, max(math.floor(quota / period), 1))
    return cores
