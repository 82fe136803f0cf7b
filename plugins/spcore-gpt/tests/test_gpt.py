"""Each type against the stock model. `full` has the whole matrix; the other tests put many checks in one launch."""

import copy
import inspect

import pytest
import spcore_gpt
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.models.gpt_neo import modeling_gpt_neo
from transformers.models.mvp import modeling_mvp
from transformers.models.rembert import modeling_rembert

import spcore
from spcore.testing import (
    Step,
    assert_same_step,
    check_family,
    check_generation,
    example_batch,
    example_model,
    run_ranks,
    run_step,
)

BERT_TYPES = ("megatron-bert", "rembert", "roformer", "big_bird")
CASES = {
    "trocr": ("plain", "padded", "checkpointed", "reentrant"),
    "mvp": ("plain", "padded", "checkpointed", "reentrant"),
    "git": ("plain", "checkpointed", "reentrant"),  # its loss needs an image
}
ALL_CASES = ("plain", "padded", "packed", "checkpointed", "reentrant")
HAS_CAUSAL_BERTS = hasattr(modeling_rembert, "create_causal_mask")
TYPES = [name for name in spcore_gpt.examples if HAS_CAUSAL_BERTS or name not in BERT_TYPES]
CACHED_TYPES = [name for name in TYPES if name not in ("openai-gpt", "git")]
LOWEST = torch.finfo(torch.float32).min


def by_cost(model_types, *, quick=(), slow=()):
    return [
        pytest.param(name, marks=() if name in quick else pytest.mark.slow if name in slow else pytest.mark.full)
        for name in model_types
    ]


def padded_batch(model, length=19):
    """Padding on the left and a hole in one row, and on the right in the other. It is longer than GPT-Neo's window."""
    batch, mask = example_batch(model, length), torch.ones(2, length, dtype=torch.long)
    mask[0, :4] = mask[0, 8:10] = mask[1, 11:] = 0
    scored = mask.bool() & mask.roll(1, 1).bool()
    return {**batch, "attention_mask": mask, "labels": batch["labels"].masked_fill(~scored, -100)}


def check_steps(cases, ranks=2):
    """`cases` has pairs of a model and a batch."""
    expected = [run_step(model, batch) for model, batch in cases]

    def run():
        for (model, batch), step in zip(cases, expected, strict=True):
            assert_same_step(run_step(spcore.parallelize(copy.deepcopy(model), keep_logits=True), batch), step)

    run_ranks(run, ranks)


def test_every_type_on_a_padded_batch():
    check_steps([(model, padded_batch(model)) for model in map(example_model, TYPES)])


@pytest.mark.parametrize("model_type", by_cost(TYPES, quick=["gpt_neo"], slow=["xglm", "openai-gpt", "roformer"]))
def test_family(model_type):
    check_family(model_type, ranks=2, strategies=["ring"], cases=CASES.get(model_type, ALL_CASES))


@pytest.mark.full
@pytest.mark.parametrize("model_type", TYPES)
def test_family_everywhere(model_type):
    cases = CASES.get(model_type, ALL_CASES)
    check_family(model_type, ranks=3, cases=cases)
    check_family(model_type, ranks=4, strategies=["hybrid"], cases=cases)


@pytest.mark.parametrize("model_type", by_cost(CACHED_TYPES, quick=["gpt_neo"], slow=["xglm", "roformer"]))
def test_generation(model_type):
    check_generation(model_type, ranks=2 if model_type == "gpt_neo" else 3, new_tokens=4)


def generated_logits(model, batch):
    settings = {"min_new_tokens": 3, "max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    inputs = {name: value for name, value in batch.items() if name != "labels"}
    return torch.stack(model.generate(**inputs, **settings).logits)


@pytest.mark.slow
def test_generation_that_the_kit_cannot_check():
    """The first GPT has no cache. GIT's padding is right only after an image."""
    gpt, git = example_model("openai-gpt").eval(), example_model("git").eval()
    text = {"input_ids": example_batch(git, 19)["input_ids"]}
    padded = {**text, "attention_mask": (torch.arange(19) >= torch.tensor([[0], [5]])).long()}
    cases = [
        (gpt, {**padded, "num_beams": 2}),
        (git, text),
        (git, {**example_batch(git, 19), **padded, "num_beams": 2}),
    ]
    misplaces_padding = "image_patch_tokens" in inspect.getsource(type(git.git).forward)  # not in transformers 5.17
    if not misplaces_padding:
        cases.append((git, padded))
    expected = [generated_logits(model, batch) for model, batch in cases]

    def run():
        spcore.parallelize(gpt)
        spcore.parallelize(git)
        for (model, batch), logits in zip(cases, expected, strict=True):
            torch.testing.assert_close(generated_logits(model, batch), logits, atol=1e-4, rtol=1e-4)
        if misplaces_padding:
            with pytest.raises(spcore.SpcoreError, match="wrong tokens for padding"):
                generated_logits(git, padded)

    run_ranks(run, 2)


@pytest.mark.parametrize(
    "model_types",
    [pytest.param(TYPES, marks=pytest.mark.full), pytest.param(TYPES[:4], marks=pytest.mark.slow)],
    ids=["all", "some"],
)
def test_a_rank_without_tokens(model_types):
    models = map(example_model, model_types)
    check_steps([(model, {name: value[:1] for name, value in example_batch(model, 3).items()}) for model in models], 4)


@pytest.mark.slow
@pytest.mark.every_version
def test_other_settings():
    models = [example_model(name, is_decoder=False) for name in BERT_TYPES]
    models += [
        example_model("roformer", is_decoder=HAS_CAUSAL_BERTS, rotary_value=True, embedding_size=16),
        example_model("trocr", use_learned_position_embeddings=False, layernorm_embedding=False),
        example_model("gpt_neo", window_size=1),
    ]
    check_steps([(model, padded_batch(model)) for model in models])


@pytest.mark.slow
@pytest.mark.every_version
def test_packed_documents_where_the_kit_has_no_such_case():
    """`check_family` packs only for a head of one module, and for a loss on text alone."""
    models = [example_model(name, is_decoder=HAS_CAUSAL_BERTS) for name in BERT_TYPES] + [example_model("git")]
    models.append(example_model("roformer", is_decoder=False, rotary_value=True))  # needs absolute positions
    lengths = (5, 9, 2, 7)
    tokens = example_batch(models[0], sum(lengths))["input_ids"][:1]
    positions = torch.cat([torch.arange(length) for length in lengths])[None]

    def step(model, logits):
        model.zero_grad(set_to_none=True)
        logits.sin().sum().backward()
        return Step({"logits": logits.detach()}, {name: weight.grad for name, weight in model.named_parameters()})

    def separately(model):
        return step(model, torch.cat([model(document).logits for document in tokens.split(lengths, 1)], 1))

    expected = list(map(separately, models))

    def run():
        for model, stock_step in zip(map(spcore.parallelize, models), expected, strict=True):
            assert_same_step(step(model, model(tokens, position_ids=positions).logits), stock_step)

    run_ranks(run, 2)


@pytest.mark.slow
def test_feed_forward_chunks_need_not_divide_a_shard():
    model = example_model("rembert", is_decoder=False, chunk_size_feed_forward=4)
    check_steps([(model, {name: value[:1] for name, value in example_batch(model, 28).items()})])


def test_a_four_dimensional_mask():
    """GPT-Neo stays causal and keeps its window. Here XGLM also sees later keys."""
    hidden = (torch.rand(2, 1, 15, 15, generator=torch.Generator().manual_seed(0)) > 0.5) & ~torch.eye(15).bool()
    models = map(example_model, ("gpt_neo", "xglm"))
    check_steps([(model, {**example_batch(model, 15), "attention_mask": hidden * LOWEST}) for model in models])


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        sizes = [leaf.numel() for leaf in tree_leaves(result) if type(leaf) is torch.Tensor]
        self.size = max([self.size, *sizes])
        return result


@pytest.mark.parametrize("model_type", by_cost([*TYPES, "bloom"], slow=["gpt_neo"]))
def test_nothing_has_an_entry_for_each_pair_of_tokens(model_type):
    length = 4096 if model_type == "bloom" else 2048  # its bias is built in tiles of a few million entries
    model = example_model(model_type, max_position_embeddings=length)
    batch = {name: value[:1] for name, value in example_batch(model, length).items()}

    def run():
        spcore.parallelize(model, check_weights=False)  # that check reads GPT-Neo's own square buffers
        with LargestTensor() as largest:
            model(**batch).loss.backward()
        return largest.size

    assert max(run_ranks(run, 2)) < length**2 / 2


def test_big_birds_sparse_attention_is_refused():
    with pytest.raises(spcore.UnsupportedModelError, match="original_full"):
        spcore.parallelize(example_model("big_bird", attention_type="block_sparse"))


def test_mvps_prompts_are_refused():
    decoder = modeling_mvp.MvpDecoder(example_model("mvp").config, use_prompt=True)
    with pytest.raises(spcore.UnsupportedModelError, match="use_prompt"):
        spcore.parallelize(decoder)


def test_gpt_neos_flash_attention_is_refused():
    model = example_model("gpt_neo")
    model.transformer.h[0].attn.attention.__class__ = modeling_gpt_neo.GPTNeoFlashAttention2
    with pytest.raises(spcore.UnsupportedModelError, match='attn_implementation="eager"'):
        spcore.parallelize(model)


@pytest.mark.skipif(HAS_CAUSAL_BERTS, reason="this transformers gives them a causal mask")
def test_a_decoder_that_sees_later_tokens_is_refused():
    with pytest.raises(spcore.UnsupportedModelError, match="Upgrade transformers"):
        spcore.parallelize(example_model("rembert"))


def test_calls_that_are_refused_on_every_rank():
    models = {name: example_model(name) for name in ("gpt_neo", "trocr", "openai-gpt")}
    tokens, index = example_batch(models["gpt_neo"], 16)["input_ids"], torch.arange(16).expand(2, -1)
    left, right = (index >= 3).long(), (index < 5).long()
    first_real_is_scored = {"attention_mask": left, "labels": tokens.masked_fill(left == 0, -100)}
    refusals = [
        ("gpt_neo", first_real_is_scored, "predicted from left padding"),
        ("openai-gpt", first_real_is_scored, "predicted from left padding"),
        ("trocr", {"attention_mask": left, "labels": tokens.masked_fill(index != 0, -100)}, "from left padding"),
        ("gpt_neo", {"attention_mask": right, "labels": tokens}, "no real token in its window of 6"),
        ("gpt_neo", {"attention_mask": torch.ones(2, 1, 16, 16, dtype=torch.bool)}, "Pass a float mask"),
        ("openai-gpt", {"attention_mask": left[:1]}, "only a 2-D attention mask"),
        ("trocr", {"position_ids": index % 7}, "one document a row"),
    ]
    # Just short of those: TrOCR does not shift its labels, and the window reaches back from token 9 to token 4.
    accepted = [
        ("trocr", first_real_is_scored),
        ("gpt_neo", {"attention_mask": right, "labels": tokens.masked_fill(index > 10, -100)}),
    ]
    expected = [run_step(models[name], {"input_ids": tokens, **batch}) for name, batch in accepted]

    def run():
        for model in models.values():
            spcore.parallelize(model)
        for name, batch, reason in refusals:
            with pytest.raises(spcore.SpcoreError, match=reason):
                models[name](tokens, **batch)
        for (name, batch), step in zip(accepted, expected, strict=True):
            assert_same_step(run_step(models[name], {"input_ids": tokens, **batch}), step)

    run_ranks(run, 2)
