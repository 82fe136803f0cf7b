"""Checks a causal LM on text: plain, padded and packed batches, checkpointing and generation."""

import copy

import torch

import spcore
from spcore.testing import Step, assert_same_step, run_step
from sweep.dropout import train_with_dropout
from sweep.kinds import CAUSAL
from sweep.result import RANKS, Result, describe, exact_or_refused, plugins_of, result_of_ranks
from sweep.tiny import tiny_model, with_default_dropout

DOCUMENTS = (5, 9, 2, 7)
FAULTY_CACHE = ("rwkv",)  # a stock decoding step mixes up the rows of a batch, so the reference has no cache
NO_LOSS_ON_TEXT = ("git",)


def check(model_type, stock_only=False):
    try:
        stock = tiny_model(model_type, CAUSAL)
        cases = stock_cases(copy.deepcopy(stock))  # some models keep state from a call
        dropping = with_default_dropout(stock)
    except Exception as error:
        return Result("not checked", describe(error))
    try:
        generated = conversation(copy.deepcopy(stock), use_cache=model_type not in FAULTY_CACHE)
    except Exception:
        generated = None
    if stock_only:
        return Result("runs")
    return result_of_ranks(check_on_rank, stock, cases, generated, dropping)


def stock_cases(model):
    """Each batch with the stock model's step. Packed documents must equal separate runs."""
    tokens = torch.randint(3, 100, (3, sum(DOCUMENTS)), generator=torch.Generator().manual_seed(1))
    mask = torch.ones_like(tokens)
    mask[0, :13] = mask[2, 15:] = 0
    labels = tokens.masked_fill(~(mask.bool() & mask.roll(1, 1).bool()), -100)
    batches = {
        "plain": {"input_ids": tokens, "labels": tokens},
        "padded": {"input_ids": tokens, "attention_mask": mask, "labels": labels},
        "unlabelled": {"input_ids": tokens, "attention_mask": mask},  # so it builds a cache
    }
    if model.config.model_type in NO_LOSS_ON_TEXT:
        batches = {name: {**batch, "labels": None} for name, batch in batches.items()}
    cases = {name: (batch, stock_step(model, batch)) for name, batch in batches.items()}
    positions = torch.cat([torch.arange(length) for length in DOCUMENTS])[None]
    packed = {"input_ids": tokens[:1], "position_ids": positions}
    parts = zip(*(tensor.split(DOCUMENTS, dim=1) for tensor in packed.values()), strict=True)
    try:
        logits = torch.cat([model(input_ids=i, position_ids=p, use_cache=False).logits for i, p in parts], dim=1)
    except TypeError:
        return cases
    return {**cases, "packed": (packed, logits_step(model, logits))}


def stock_step(model, batch):
    try:
        return run_step(model, batch)
    except spcore.UnsupportedModelError:  # `run_step` looks for towers; `parallelize` will refuse the model too
        return None


def logits_step(model, logits):
    (logits * torch.arange(logits.numel()).sin().view_as(logits)).sum().backward()
    step = Step({"logits": logits.detach()}, {name: weight.grad for name, weight in model.named_parameters()})
    model.zero_grad(set_to_none=True)
    return step


def conversation(model, use_cache=True):
    """The logits of greedy decoding from left-padded prompts that are longer than any window."""
    prompt = torch.randint(3, 100, (2, 17), generator=torch.Generator().manual_seed(2))
    mask = torch.ones_like(prompt)
    mask[0, :9] = 0
    settings = {"min_new_tokens": 5, "max_new_tokens": 5, "do_sample": False, "use_cache": use_cache, "pad_token_id": 0}
    output = model.eval().generate(
        prompt, attention_mask=mask, return_dict_in_generate=True, output_logits=True, **settings
    )
    return Step({"logits": torch.stack(output.logits)}, {})


def check_on_rank(stock, cases, generated, dropping):
    result = Result("exact")
    model = spcore.parallelize(copy.deepcopy(stock))
    result.plugin = plugins_of(model)
    rows = []
    head = model.get_output_embeddings()
    handle = head.register_forward_hook(lambda module, args, output: rows.append(output.shape[:-1].numel()))
    for name in ("plain", "padded"):
        batch, expected = cases[name]
        step = run_step(model, batch)
        assert_same_step(step, expected)
        assert sum(expected.tokens.values()), "no layer ran"
        for tower, whole in expected.tokens.items():
            assert step.tokens[tower] <= 0.65 * whole, f"{tower} ran {step.tokens[tower]} of {whole} tokens on a rank"
    handle.remove()
    if batch["labels"] is not None:
        result.loss = "chunked loss" if max(rows) < batch["labels"].numel() / RANKS / 2 else "whole logits"

    assert_same_step(run_step(model, cases["unlabelled"][0]), cases["unlabelled"][1])

    model = spcore.parallelize(spcore.restore(model), keep_logits=True)
    enable_checkpointing(model)
    assert_same_step(run_step(model, cases["plain"][0]), cases["plain"][1])
    if "packed" in cases:
        batch, expected = cases["packed"]
        result.packing = exact_or_refused("packed", lambda: logits_step(model, model(**batch).logits), expected)
    if generated is not None:
        result.generation = exact_or_refused("generate", lambda: conversation(model), generated)
    if dropping is not None:
        result.dropout = train_with_dropout(dropping, cases["padded"][0])
    return result


def enable_checkpointing(model):
    if model.supports_gradient_checkpointing:
        (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()


def warm_up():
    """Do the late imports once, in the parent, and not in every child."""
    model = spcore.parallelize(tiny_model("olmo2", CAUSAL))
    enable_checkpointing(model)
    run_step(model, stock_cases(tiny_model("olmo2", CAUSAL))["padded"][0])
    conversation(model)
