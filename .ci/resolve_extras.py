"""Check that every runtime extra can be installed from wheels on JetPack 6, which has Python 3.10 on aarch64.

JetPack's own OpenCV and ONNX Runtime are built for NumPy 1, and an OpenCV from pip would hide JetPack's. So no install
may bring NumPy 2, and only the `ocr` extra, which a bundle with its own OCR does not need, may bring OpenCV.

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
JETPACK_NUMPY = "numpy==1.21.5"
UV = [sys.executable, "-m", "uv", "pip", "compile", "-", "--no-config", "--no-python-downloads"]
BARE = ["--no-header", "--no-annotate"]
TARGET = ["--python-version=3.10", "--python-platform=aarch64-manylinux_2_35", "--only-binary=:all:"]
# OpenVINO is for Intel CPUs, and pip compiles pdqhash, which has no wheel for aarch64.
LEFT_OUT = {"export", "test", "openvino", "pdq"}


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


def resolve(extras: set[str], *installed: str) -> dict[str, str]:
    """Return the version of each package that these extras install. Extras that resolve together resolve apart too."""
    wanted = "\n".join(requirements([*installed, *PROJECT["dependencies"], f"{PROJECT['name']}[{','.join(extras)}]"]))
    result = subprocess.run([*UV, *BARE, *TARGET], input=wanted, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{result.stderr}The runtime extras cannot be installed on JetPack 6.")
    versions = dict(line.split("==") for line in result.stdout.splitlines())
    if not versions["numpy"].startswith("1."):
        sys.exit(f"On JetPack 6, NumPy {versions['numpy']} would break JetPack's own OpenCV and ONNX Runtime.")
    return versions


if __name__ == "__main__":
    extras = set(PROJECT["optional-dependencies"]) - LEFT_OUT
    resolve({"tensorrt"}, JETPACK_NUMPY)  # The install that docs/gpu.md gives leaves it in place.
    resolve(extras)
    versions = resolve(extras - {"ocr"})
    if hiding := [name for name in versions if name.startswith("opencv")]:
        sys.exit(f"On JetPack 6, {hiding[0]} would hide JetPack's own OpenCV.")
    print(f"The extras {', '.join(sorted(extras))} resolve for Python 3.10 on aarch64, with NumPy {versions['numpy']}.")
