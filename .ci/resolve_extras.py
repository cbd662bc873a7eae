"""Check that every runtime extra can be installed from wheels on JetPack 6, which has Python 3.10 on aarch64.

    python .ci/resolve_extras.py

uv resolves for that platform without installing anything. It cannot be told a kernel's name, on which some of our
requirements depend, so the markers in pyproject.toml are evaluated here first.
"""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from packaging.requirements import Requirement

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
JETPACK_6 = {
    "python_version": "3.10",
    "python_full_version": "3.10.12",
    "sys_platform": "linux",
    "platform_system": "Linux",
    "platform_machine": "aarch64",
    "platform_release": "5.15.148-tegra",
}
UV = [sys.executable, "-m", "uv", "pip", "compile", "-", "--quiet", "--no-config"]
TARGET = ["--python-version=3.10", "--python-platform=aarch64-manylinux_2_35", "--only-binary=:all:"]
WORKSTATION_EXTRAS = {"export", "test"}


def requirements(lines: list[str]) -> Iterator[str]:
    """Yield the requirements that apply on a Jetson, with references to our own extras expanded."""
    for requirement in map(Requirement, lines):
        if requirement.marker and not requirement.marker.evaluate(JETPACK_6):
            continue
        requirement.marker = None
        if requirement.name != PROJECT["name"]:
            yield str(requirement)
            continue
        for extra in requirement.extras:
            yield from requirements(PROJECT["optional-dependencies"][extra])


if __name__ == "__main__":
    # Extras that resolve together also resolve apart, so one run covers every combination.
    extras = ",".join(extra for extra in PROJECT["optional-dependencies"] if extra not in WORKSTATION_EXTRAS)
    wanted = "\n".join(requirements([*PROJECT["dependencies"], f"{PROJECT['name']}[{extras}]"]))
    if subprocess.run([*UV, *TARGET], input=wanted, stdout=subprocess.DEVNULL, text=True).returncode:
        sys.exit("The runtime extras cannot be installed on JetPack 6.")
    print(f"The extras {extras} resolve for Python 3.10 on aarch64.")
