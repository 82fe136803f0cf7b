"""A decoding step on an accelerator waits for it at most twice, and reads the cache where it lies."""

import copy

import pytest
import simulated
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import spcore
from spcore.testing import example_model

PROMPT, ROWS = 600, 3


class LargestResult(TorchDispatchMode):
    """The most floating-point values that one op has written, outside the ops that attend."""

    largest = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not op.is_view and "attention" not in str(op):
            floats = (leaf for leaf in tree_leaves(result) if torch.is_tensor(leaf) and leaf.is_floating_point())
            self.largest = max([self.largest, *(tensor.numel() for tensor in floats)])
        return result


@pytest.mark.parametrize(
    ("kernels", "dtype"), [("cuda", torch.bfloat16), ("cuda", torch.float32), ("npu", torch.bfloat16)]
)
@pytest.mark.slow
def test_a_step_waits_twice_and_copies_no_cache(kernels, dtype):
    stock = example_model("llama").eval().to(dtype)

    def rank():
        model = spcore.parallelize(copy.deepcopy(stock).to(simulated.DEVICE), backend=kernels)
        prompt = torch.randint(3, 100, (ROWS, PROMPT), generator=torch.Generator().manual_seed(0))
        mask = (torch.arange(PROMPT) >= torch.tensor([[0], [7], [30]])).long()
        prompt, mask = prompt.to(simulated.DEVICE), mask.to(simulated.DEVICE)

        def generate(length, new_tokens):
            lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens, "return_dict_in_generate": True}
            return model.generate(prompt[:, :length], attention_mask=mask[:, :length], **lengths)

        def waits(new_tokens):
            with simulated.count_waits() as counted:
                generate(40, new_tokens)
            return counted

        waits(2)  # the trials
        in_five_steps = waits(7) - waits(2)
        assert in_five_steps.total() <= 2 * 5, in_five_steps

        output = generate(PROMPT, 1)
        cache, mask = output.past_key_values, torch.nn.functional.pad(mask, (0, 1), value=1)
        with torch.no_grad(), LargestResult() as seen:
            model(output.sequences[:, -1:], attention_mask=mask, past_key_values=cache)
        assert 0 < seen.largest < cache.layers[0].keys.numel() / ROWS / 4

    simulated.run_ranks(rank, 2, kernels=kernels)
