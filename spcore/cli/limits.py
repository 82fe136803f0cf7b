"""Refuses sizes that cannot fit this machine, or could never finish.

Every estimate is a lower bound, so that what can run is not refused. All are integers: an option can overflow a float.
"""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from spcore.errors import SpcoreError

_DAY = 24 * 3600
_LONGEST_RUN = 7 * _DAY
_STEPS_A_SECOND = 1000  # Python alone keeps the smallest model below this
_CORE_FLOPS, _ACCELERATOR_FLOPS = 2 * 10**11, 2 * 10**15
_KEPT_IN_A_LAYER = 4  # hidden states that wait for the backward pass: a norm's input and output, queries, the result
_BATCH_BYTES = 16  # of a token: its id, and its label or position
_PLAN_TOKEN_BYTES, _PLAN_DOCUMENT_BYTES = 40, 400  # a plan's masks and tiles are real
_RANK_BYTES = 48 << 20  # under half of the pages that a forked rank of a tiny model does not share
_RANK_FILES = 3  # the launcher's pipes to one rank


@dataclass(frozen=True)
class _Shape:
    """A size that the config does not give is 0. `full_layers` are those that see the whole of a document."""

    width: int
    layers: int
    full_layers: int
    vocabulary: int

    @classmethod
    def of(cls, model: Any) -> _Shape:
        config = model.config.get_text_config()
        sizes = (getattr(config, name, None) for name in ("hidden_size", "num_hidden_layers", "vocab_size"))
        width, layers, vocabulary = (size if isinstance(size, int) else 0 for size in sizes)
        if kinds := getattr(config, "layer_types", None):
            full_layers = list(kinds).count("full_attention")
        else:
            full_layers = 0 if getattr(config, "sliding_window", None) else layers
        return cls(width, layers, full_layers, 0 if model.get_output_embeddings() is None else vocabulary)

    def attention_flops(self, length: int) -> int:
        """Forward: two products, each a multiplication and an addition, over half of all pairs of tokens."""
        return 2 * length**2 * self.width * self.full_layers


def host_memory() -> int:
    """Bytes of memory and swap."""
    if sys.platform == "win32":
        return 1 << 47  # the address space
    size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if sys.platform != "linux":
        return 2 * size  # swap grows on demand
    lines = Path("/proc/meminfo").read_text().splitlines()
    return size + sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("SwapTotal:"))


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def require_ranks(ranks: int) -> None:
    asked, remedy = f"--ranks {ranks}", "Use fewer ranks."
    _require_memory(ranks * _RANK_BYTES, asked, remedy)
    allowed = _ulimit("RLIMIT_NOFILE")
    if allowed is not None and ranks * _RANK_FILES > allowed:
        raise SpcoreError(
            f"{asked} needs at least {ranks * _RANK_FILES:,} open files, and a process may have {allowed:,}. "
            "Use fewer ranks, or raise `ulimit -n`."
        )


def require_check(model: Any, length: int, new_tokens: int, device: str) -> None:
    """The stock model sets the bound: it runs alone, in float32, with whole logits."""
    shape, rate = _Shape.of(model), _flops(device, 1)

    asked, remedy = f"--length {length}", "Use a shorter --length."
    # The loss holds the logits, their log-softmax and a gradient at once.
    values = _KEPT_IN_A_LAYER * shape.layers * shape.width + 3 * shape.vocabulary
    _require_memory(length * (_BATCH_BYTES + (4 * values if device == "cpu" else 0)), asked, remedy)
    _require_time(3 * shape.attention_flops(length) // rate, asked, remedy)

    asked, remedy = f"--generate {new_tokens}", "Generate fewer tokens."
    # Each step's logits are kept, and then stacked. From an accelerator, one copy passes through the host.
    _require_memory(new_tokens * shape.vocabulary * 4 * (2 if device == "cpu" else 1), asked, remedy)
    _require_time(new_tokens // _STEPS_A_SECOND + shape.attention_flops(new_tokens) // rate, asked, remedy)


def require_bench(
    model: Any, length: int, *, documents: int, steps: int, checkpointing: bool, device: str, ranks: int, hosts: int
) -> None:
    """The leanest strategy sets the bound. Stock may still run out of memory, which is one of the results."""
    shape, rate = _Shape.of(model), _flops(device, ranks) * hosts
    asked, remedy = f"--length {length}", "Use a shorter --length."
    if device == "cpu":
        values = (1 if checkpointing else _KEPT_IN_A_LAYER) * shape.layers * shape.width
        _require_memory(length * values * model.dtype.itemsize // hosts, asked, remedy)
    flops = 3 * documents * shape.attention_flops(length // documents)
    _require_time(flops // rate, asked, remedy)
    _require_time(max(steps // _STEPS_A_SECOND, steps * flops // rate), f"--steps {steps}", "Use fewer --steps.")


def require_plan(length: int, documents: int) -> None:
    size = length * _PLAN_TOKEN_BYTES + documents * _PLAN_DOCUMENT_BYTES
    asked = f"A plan for --length {length} and --documents {documents}"
    _require_memory(size, asked, "Use fewer --documents, or a shorter --length.", one_process=True)


def _ulimit(name: str) -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    allowed, _ = resource.getrlimit(getattr(resource, name))
    return None if allowed == resource.RLIM_INFINITY else allowed


def _flops(device: str, accelerators: int) -> int:
    return cores() * _CORE_FLOPS if device == "cpu" else accelerators * _ACCELERATOR_FLOPS


def _require_memory(size: int, asked: str, remedy: str, *, one_process: bool = False) -> None:
    available, owner = host_memory(), "this machine has"
    allowed = _ulimit("RLIMIT_AS") if one_process else None
    if allowed is not None and allowed < available:
        available, owner = allowed, "`ulimit -v` allows"
    if size > available:
        raise SpcoreError(
            f"{asked} needs at least {_ratio(size, 2**30)} GiB of memory, and {owner} {_ratio(available, 2**30)} GiB. "
            f"{remedy}"
        )


def _require_time(seconds: int, asked: str, remedy: str) -> None:
    if seconds > _LONGEST_RUN:
        raise SpcoreError(
            f"{asked} would take at least {_ratio(seconds, _DAY)} days here, and spcore starts no run of more than "
            f"{_LONGEST_RUN // _DAY}. {remedy}"
        )


def _ratio(amount: int, unit: int) -> str:
    ratio = Decimal(amount) / unit
    return f"{ratio:,.1f}" if ratio < 10**9 else f"{ratio:.1e}"
