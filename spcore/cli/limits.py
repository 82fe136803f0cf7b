"""Refuses sizes that cannot fit this machine, or could never finish.

Every estimate is a lower bound, so that what can run is not refused. All are integers: an option can overflow a float.
"""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from transformers import PreTrainedModel

from spcore.errors import SpcoreError

_DAY = 24 * 3600
_LONGEST_RUN = 7 * _DAY
_STEPS_A_SECOND = 1000  # Python alone keeps the smallest model below this
_CORE_FLOPS = 2 * 10**11
_ACCELERATOR_FLOPS = 2 * 10**15
_PASSES_IN_A_STEP = 3  # the backward pass costs at least two forward passes
_FLOAT32_BYTES = 4
_KEPT_IN_A_LAYER = 4  # hidden states that wait for the backward pass: a norm's input and output, queries, the result
_BATCH_BYTES = 16  # of a token: its id, and its label or position
_PLAN_TOKEN_BYTES = 40
_PLAN_DOCUMENT_BYTES = 400
_RANK_BYTES = 48 << 20  # under half of the pages that a forked rank of a tiny model does not share
_RANK_FILES = 3  # the launcher's pipes to one rank


@dataclass(frozen=True)
class _Shape:
    """The sizes of a model's text tower. A size that the config does not give is 0.

    Attributes:
        width: The hidden size.
        layers: The number of layers.
        full_layers: How many of them attend to the whole of a document.
        vocabulary: The number of logits for each token, or 0 without a language-model head.
    """

    width: int
    layers: int
    full_layers: int
    vocabulary: int

    @classmethod
    def of(cls, model: PreTrainedModel) -> _Shape:
        config = model.config.get_text_config()

        def size(name: str) -> int:
            value = getattr(config, name, None)
            return value if isinstance(value, int) else 0

        layers = size("num_hidden_layers")
        if getattr(config, "layer_types", None):
            full_layers = list(config.layer_types).count("full_attention")
        elif getattr(config, "sliding_window", None):
            full_layers = 0
        else:
            full_layers = layers
        vocabulary = 0 if model.get_output_embeddings() is None else size("vocab_size")
        return cls(size("hidden_size"), layers, full_layers, vocabulary)

    def attention_flops(self, length: int) -> int:
        """Forward: two products, each a multiplication and an addition, over half of all pairs of tokens."""
        return 2 * length**2 * self.width * self.full_layers


def host_memory() -> int:
    """Bytes of memory and swap."""
    if sys.platform == "win32":
        return 1 << 47  # the address space
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if sys.platform != "linux":
        return 2 * memory  # swap grows on demand
    for line in Path("/proc/meminfo").read_text().splitlines():
        if line.startswith("SwapTotal:"):
            swap_kib = int(line.split()[1])
            return memory + swap_kib * 1024
    return memory


def cores() -> int:
    """How many CPU cores this process may use."""
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def require_ranks(ranks: int) -> None:
    """Refuse more local ranks than there is memory, or there are open files, for."""
    asked = f"--ranks {ranks}"
    _require_memory(ranks * _RANK_BYTES, asked, "Use fewer ranks.")
    allowed = _ulimit("RLIMIT_NOFILE")
    if allowed is not None and ranks * _RANK_FILES > allowed:
        raise SpcoreError(
            f"{asked} needs at least {ranks * _RANK_FILES:,} open files, and a process may have {allowed:,}. "
            "Use fewer ranks, or raise `ulimit -n`."
        )


def require_check(model: PreTrainedModel, length: int, new_tokens: int, device: str) -> None:
    """For `spcore check`. The stock model sets the bound: it runs alone, in float32, with whole logits."""
    shape = _Shape.of(model)
    rate = _peak_flops(device, accelerators=1)

    asked, remedy = f"--length {length}", "Use a shorter --length."
    token_bytes = _BATCH_BYTES
    if device == "cpu":
        activations = _KEPT_IN_A_LAYER * shape.layers * shape.width
        logits = 3 * shape.vocabulary  # the loss holds the logits, their log-softmax and a gradient at once
        token_bytes += (activations + logits) * _FLOAT32_BYTES
    _require_memory(length * token_bytes, asked, remedy)
    _require_time(_PASSES_IN_A_STEP * shape.attention_flops(length) // rate, asked, remedy)

    asked, remedy = f"--generate {new_tokens}", "Generate fewer tokens."
    # Each step's logits are kept, and then joined. From an accelerator, one copy passes through host memory.
    copies = 2 if device == "cpu" else 1
    _require_memory(copies * new_tokens * shape.vocabulary * _FLOAT32_BYTES, asked, remedy)
    _require_time(new_tokens // _STEPS_A_SECOND + shape.attention_flops(new_tokens) // rate, asked, remedy)


def require_bench(
    model: PreTrainedModel,
    length: int,
    *,
    documents: int,
    steps: int,
    checkpointing: bool,
    device: str,
    ranks: int,
    nodes: int,
) -> None:
    """For `spcore bench`. The leanest strategy sets the bound: stock running out of memory is one of the results."""
    shape = _Shape.of(model)
    rate = _peak_flops(device, accelerators=ranks) * nodes

    asked, remedy = f"--length {length}", "Use a shorter --length."
    if device == "cpu":
        kept_in_a_layer = 1 if checkpointing else _KEPT_IN_A_LAYER
        token_bytes = kept_in_a_layer * shape.layers * shape.width * model.dtype.itemsize
        _require_memory(length * token_bytes // nodes, asked, remedy)
    step_flops = _PASSES_IN_A_STEP * documents * shape.attention_flops(length // documents)
    _require_time(step_flops // rate, asked, remedy)

    seconds = max(steps // _STEPS_A_SECOND, steps * step_flops // rate)
    _require_time(seconds, f"--steps {steps}", "Use fewer --steps.")


def require_plan(length: int, documents: int, batch_size: int = 1) -> None:
    """For `spcore plan`, whose activations are fake but whose masks and tiles are real."""
    size = batch_size * (length * _PLAN_TOKEN_BYTES + documents * _PLAN_DOCUMENT_BYTES)
    asked = f"A plan for --length {length}, --documents {documents} and --batch-size {batch_size}"
    remedy = "Use fewer --documents, a shorter --length or a smaller batch."
    _require_memory(size, asked, remedy, one_process=True)


def _ulimit(name: str) -> int | None:
    """The soft limit on a resource, or None if it has none."""
    if sys.platform == "win32":
        return None
    import resource

    allowed, _ = resource.getrlimit(getattr(resource, name))
    return None if allowed == resource.RLIM_INFINITY else allowed


def _peak_flops(device: str, accelerators: int) -> int:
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
    """`amount / unit` as text, even where a float would overflow."""
    ratio = Decimal(amount) / unit
    return f"{ratio:,.1f}" if ratio < 10**9 else f"{ratio:.1e}"
