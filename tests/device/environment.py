"""Prepares to run a checkout with whatever Python the machine has, installing nothing."""

import importlib.util
import os
import platform
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROJECTS = [ROOT, *sorted(path.parent for path in ROOT.glob("plugins/*/pyproject.toml"))]
REPORTED = ("torch", "transformers", "accelerate", "triton", "torch-npu", "flash-attn", "fla-core", "pytest")


def settings(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())


def unmet_requirements():
    """spcore's own, and pytest, each with the version that was found."""
    if importlib.util.find_spec("packaging") is None:
        return ["packaging (not installed)"]
    from packaging.requirements import Requirement

    unmet = []
    for requirement in map(Requirement, [*settings(ROOT)["project"]["dependencies"], "pytest>=7"]):
        version = installed_version(requirement.name)
        if version is None or not requirement.specifier.contains(version, prereleases=True):
            unmet.append(f"{requirement} ({version or 'not installed'})")
    return unmet


def installed_version(name):
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def checkout_path(scratch):
    """A `PYTHONPATH` on which the checkout counts as installed. The plugins' entry points are written to `scratch`."""
    for project in (settings(folder)["project"] for folder in PROJECTS):
        name, version = project["name"], project["version"]
        info = scratch / f"{name.replace('-', '_')}-{version}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        if entries := project.get("entry-points", {}).get("spcore"):
            lines = "".join(f"{entry} = {module}\n" for entry, module in entries.items())
            (info / "entry_points.txt").write_text(f"[spcore]\n{lines}")
    helpers = [ROOT / folder for folder in settings(ROOT)["tool"]["pytest"]["ini_options"]["pythonpath"]]
    inherited = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    return os.pathsep.join(map(str, [scratch, *PROJECTS, *helpers, ROOT / "tests/benchmarks", *inherited]))


def find_accelerator():
    """Its type and a description, or None."""
    import torch

    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None or device.type not in ("cuda", "npu"):
        return None
    module = torch.get_device_module(device)
    memory = module.get_device_properties(0).total_memory / 2**30
    return device.type, f"{module.device_count()} x {module.get_device_name(0)}, {memory:.0f} GiB"


def describe_machine():
    packages = (f"{name} {version}" for name in REPORTED if (version := installed_version(name)))
    return {
        "Host": f"{platform.platform()}, {os.cpu_count()} cores",
        "Versions": ", ".join([f"Python {sys.version.split()[0]}", *packages]),
        "Commit": subprocess.getoutput(f"git -C '{ROOT}' describe --always --dirty 2>/dev/null") or "unknown",
    }
