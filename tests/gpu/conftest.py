"""The report that `make test-gpu` ends with. It names the hardware and the versions, and holds no image or caption."""

import platform
import shutil
import subprocess
from importlib.metadata import distributions
from pathlib import Path

import hcedge
from hcedge.backends.survey import survey
from hcedge.reports import tables

PACKAGES = ("tensorrt", "tensorrt_rtx_cu13", "onnxruntime-gpu", "onnxruntime", "cuda-bindings", "numpy")
JETPACK = Path("/etc/nv_tegra_release")


def pytest_terminal_summary(terminalreporter):
    outcomes = ("passed", "failed", "error", "skipped")
    results = [(outcome, report) for outcome in outcomes for report in terminalreporter.getreports(outcome)]
    if rows := sorted(row(outcome, report) for outcome, report in results if "test_hardware.py" in report.nodeid):
        terminalreporter.section("Please send us this report")
        terminalreporter.line("\n".join(f"- {fact}" for fact in machine()))
        terminalreporter.line("\n" + tables.markdown([("engine", "check", "result", "details"), *rows]))


def row(outcome, report):
    check, _, engine = report.head_line.removeprefix("test_").removesuffix("]").partition("[")
    details = [f"{name} {value}" for name, value in report.user_properties]
    if outcome == "skipped":
        details.append(report.longrepr[-1].removeprefix("Skipped: "))
    elif outcome != "passed":
        details.append(" ".join(report.longrepr.reprcrash.message.split())[:1000])
    return engine, check.replace("_", " "), outcome, "; ".join(details)


def machine():
    versions = [f"{found.name} {found.version}" for name in PACKAGES for found in distributions(name=name)]
    yield f"hcedge {hcedge.__version__}, Python {platform.python_version()}, {platform.platform()}"
    yield ", ".join(versions)
    if JETPACK.exists():
        yield JETPACK.read_text().splitlines()[0]
    elif shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
        yield from subprocess.run(query, capture_output=True, text=True).stdout.splitlines()
    yield from (f"{kind}: {support}" for kind, support in survey())
