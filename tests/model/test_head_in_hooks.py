"""A hook that runs on a shard may call the LM head or the projector, which then must not split their input again."""

import copy

import pytest
import torch

import spcore
from spcore.testing import assert_same_step, example_batch, example_model, run_ranks, run_step
from spcore.testing.families import enable_checkpointing


def with_lens(model, hooked):
    """A logit lens that steers: it adds the embeddings of the tokens that the head would predict at this point."""

    def steer(module, args, output):
        return output + 5 * model.lm_head(output).softmax(-1) @ model.model.embed_tokens.weight

    model.get_submodule(hooked).register_forward_hook(steer)
    return model


@pytest.mark.parametrize(
    ("hooked", "checkpointed"), [("model.layers.0", False), ("model.layers.1.mlp", True), ("model.norm", False)]
)
def test_a_logit_lens_is_exact(hooked, checkpointed):
    base = example_model("llama")
    batch = example_batch(base, 83)
    unlabelled = {"input_ids": batch["input_ids"]}

    def build():
        model = with_lens(copy.deepcopy(base).train(), hooked)
        if checkpointed:
            enable_checkpointing(model)
        return model

    def main():
        stock, model = build(), spcore.parallelize(build())
        for inputs in (batch, unlabelled):
            assert_same_step(run_step(model, inputs), run_step(stock, inputs))

    run_ranks(main, 3)


def test_a_hook_that_only_looks_gets_its_shards_values():
    def main():
        model = spcore.parallelize(example_model("llava"))
        projector, seen = model.model.multi_modal_projector, []

        def look(module, args, output):
            features = output[..., :1] * torch.linspace(1, 2, projector.linear_1.in_features)
            seen.append((model.lm_head(output), output @ model.lm_head.weight.T))
            seen.append((projector(features), type(projector).forward(projector, features)))

        model.model.language_model.layers[0].register_forward_hook(look)
        model(**example_batch(model, 83))
        assert len(seen) == 2
        for actual, expected in seen:
            torch.testing.assert_close(actual, expected)

    run_ranks(main, 2)
