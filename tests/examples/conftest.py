import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def torchrun():
    """`torchrun(script, *arguments)` runs one of docs/examples on local ranks, and returns what it printed."""

    def run(script, *arguments, ranks=2, before=()):
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        path = Path(__file__).parents[2] / "docs/examples" / script
        command = [*launcher, f"--nproc-per-node={ranks}", *before, path]
        result = subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True, timeout=500)
        assert result.returncode == 0, result.stderr[-4000:]
        return result.stdout

    return run
