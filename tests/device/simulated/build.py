"""Compiles the device, once for each torch and each state of its source."""

import fcntl
import hashlib
import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

import torch

HERE = Path(__file__).parent


@cache
def library():
    """The path of the shared library."""
    sources = sorted([*HERE.glob("*.cpp"), *HERE.glob("*.h")])
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:12]
    path = HERE / "__pycache__" / f"device-{torch.__version__}-{digest}.so"
    path.parent.mkdir(exist_ok=True)
    with open(path.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # pytest's workers ask at the same time
        if not path.exists():
            unfinished = path.with_suffix(".partial")
            compile_to(unfinished)
            unfinished.rename(path)
    return path


def compile_to(path):
    compiler = os.environ.get("CXX", "g++")
    if shutil.which(compiler) is None:
        raise RuntimeError(f"The simulated accelerator needs a C++20 compiler. Install {compiler}, or set CXX.")
    home = Path(torch.__file__).parent
    options = ["-std=c++20", "-O0", "-shared", "-fPIC", "-w"]  # optimising would triple the time
    torch_options = [f"-I{home}/include", f"-L{home}/lib", "-lc10", "-ltorch_cpu"]
    subprocess.run([compiler, HERE / "device.cpp", *options, *torch_options, "-o", path], check=True)
