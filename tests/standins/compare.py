"""Print how a stand-in differs from the real bindings: `python -m tests.standins.compare MODULE`.

It runs in a process of its own, because two versions of one library cannot share one.
"""

import enum
import importlib
import inspect
import re
import sys

from tests.standins import driver, tensorrt, tensorrt_rtx


def public(owner):
    inherits = inspect.isclass(owner) and owner is not driver.Driver
    return {name: getattr(owner, name) for name in (dir if inherits else vars)(owner) if not name.startswith("_")}


def real_signatures(function):
    """Each overload's parameters as (name, has a default), as pybind11 and Cython put them in docstrings."""
    for parameters in re.findall(
        rf"^(?:\d+\. )?{function.__name__}\((.*?)\)(?: -> .*)?$", function.__doc__, re.MULTILINE
    ):
        parts = filter(None, re.sub(r"\[.*?\]+|<.*?>", "", parameters).split(", "))
        yield [(re.split("[:=]", part)[0].split()[-1], "=" in part) for part in parts if not part.startswith("self")]


def takes(real, ours):
    """Whether an overload starts with our parameters and needs no others. Some bindings name theirs arg0, arg1."""
    names = list(inspect.signature(ours).parameters)[1:]
    return any(
        len(overload) >= len(names)
        and all(name in (mine, f"arg{i}") for i, (mine, (name, _)) in enumerate(zip(names, overload, strict=False)))
        and all(default for _, default in overload[len(names) :])
        for overload in real_signatures(real)
    )


def compare(ours, real, members):
    """Yields (name, whether it matches)."""
    for name, member in members.items():
        label, twin = f"{ours.__name__}.{name}", getattr(real, name, None)
        if twin is None:
            yield label, False
        elif isinstance(member, enum.EnumMeta):
            yield from ((f"{label}.{value}", hasattr(twin, value)) for value in member.__members__)
        elif inspect.isclass(member):
            constructor = {"__init__": member.__init__} if name in ("Builder", "OnnxParser", "Runtime") else {}
            yield from compare(member, twin, public(member) | constructor)
        elif hasattr(member, "results"):
            returned = re.findall(r"^\s*\w+ : ", twin.__doc__.partition("Returns\n")[2].partition("See Also")[0], re.M)
            yield label, takes(twin, member) and len(returned) == member.results
        else:
            yield label, not inspect.isfunction(member) or takes(twin, member)


if __name__ == "__main__":
    real = importlib.import_module(sys.argv[1])
    if "cuda" in sys.argv[1]:
        findings = dict(compare(driver.Driver, real, public(driver.Driver)))
        version = importlib.import_module("cuda.bindings").__version__
    else:
        ours = tensorrt_rtx if "rtx" in sys.argv[1] else tensorrt
        classes = {name: v for name, v in public(ours).items() if tensorrt.__name__ in getattr(v, "__module__", "")}
        findings, version = dict(compare(ours, real, classes)), real.__version__
    print(version, len(findings), *(name for name, matches in findings.items() if not matches))
