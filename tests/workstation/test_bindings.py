"""The stand-ins, and so every call that the backend makes, against NVIDIA's real bindings."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

BINDINGS = Path(sys.prefix) / "bindings"  # `make test` installs them here, each in a folder of its own


def empty_libraries(folder, bindings, major):
    """The bindings import beside libraries that define TensorRT's entry points and do nothing."""
    undefined = subprocess.check_output(["nm", "-Du", bindings / "tensorrt_bindings" / "tensorrt.so"], text=True)
    names = [name for name in undefined.split() if name.startswith(("create", "get", "init")) and "@" not in name]
    source = "".join(f"void *{name}(void) {{ return 0; }}\n" for name in names)
    for library in ("nvinfer", "nvinfer_plugin", "nvonnxparser"):
        command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", folder / f"lib{library}.so.{major}"]
        subprocess.run(command, input=source, text=True, check=True)


@pytest.mark.parametrize(
    ("module", "folder", "version"),
    [
        ("tensorrt_bindings", "tensorrt-10", "10.3."),
        ("tensorrt_bindings", "tensorrt-11", "11."),
        ("tensorrt_rtx", None, "1."),
        ("cuda.bindings.driver", "cuda-12", "12."),
        ("cuda.bindings.driver", None, "13."),
    ],
)
def test_every_name_and_signature_is_real(tmp_path, module, folder, version):
    if not (find_spec("tensorrt_rtx") and (folder is None or (BINDINGS / folder).is_dir())):
        pytest.skip("`make test` installs NVIDIA's bindings on x86-64 Linux")
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "PYTHONPATH": str(BINDINGS / (folder or "none"))}
    if module == "tensorrt_bindings":
        empty_libraries(tmp_path, BINDINGS / folder, version.split(".")[0])
    command = [sys.executable, "-m", "tests.standins.compare", module]
    output = subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2], text=True)
    found, checked, *mismatches = output.split()
    assert (found.startswith(version), mismatches) == (True, [])
    assert int(checked) >= 25
