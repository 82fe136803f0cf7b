"""`share_prefixes=True` gives stock's outputs and gradients, and computes each distinct prefix once."""

import copy

import numpy as np
import pytest
import torch
import torch.distributed as dist
from shared_batches import distinct_prefixes, draw_texts, in_rows, packed, prompt_with_answers, saved_tokens

import spcore
from spcore.testing import assert_same_step, example_batch, example_model, run_ranks, run_step
from spcore.testing.comparison import relative_error


def shared(stock, **options):
    return spcore.parallelize(copy.deepcopy(stock), share_prefixes=True, **options)


def random_trees(stock, strategy, seeds):
    """Returns, for each batch, the tokens that have been saved."""
    model = shared(stock, strategy=strategy)
    counts = []
    for seed in seeds:
        rng = np.random.default_rng(seed)
        texts = draw_texts(rng)
        padding = ("right", "left", "both", "packed")[seed % 4]
        batch = packed(texts) if padding == "packed" else in_rows(texts, padding, rng)
        batch["labels"][torch.from_numpy(rng.random(batch["labels"].shape) < 0.2)] = -100  # so the rows' labels differ
        if seed % 3 == 0:
            del batch["labels"]
        step = run_step(model, batch | {"output_hidden_states": True})
        assert_same_step(step, run_step(stock, batch | {"output_hidden_states": True}))
        (tower,) = spcore.explain(model).towers
        assert sum(tower.tokens) + tower.saved_tokens == batch["input_ids"].numel()
        assert step.tokens["model"] == max(tower.tokens[dist.get_rank()], 1) * len(stock.model.layers)
        pads = batch["input_ids"].numel() - sum(map(len, texts))
        assert distinct_prefixes(texts) <= sum(tower.tokens) <= distinct_prefixes(texts) + pads
        assert max(tower.tokens) - min(tower.tokens) <= 1
        counts.append(tower.saved_tokens)
    return counts


@pytest.mark.parametrize(("ranks", "strategy"), [(1, "auto"), (2, "ulysses"), (3, "ring"), (4, "hybrid")])
def test_random_trees_and_paddings_match_stock(ranks, strategy, request):
    stock = example_model("mistral", sliding_window=5 if ranks % 2 else None)
    count = 16 if request.config.getoption("--full") else 4
    saved, *_ = run_ranks(random_trees, ranks, stock, strategy, range(ranks * 16, ranks * 16 + count), timeout=200)
    assert all(saved)


def check_families(model_types, options):
    texts = [*prompt_with_answers(13, [6, 4, 0, 7]), *prompt_with_answers(5, [3, 2], seed=1)]
    for model_type in model_types:
        stock = example_model(model_type, **({"alibi": False} if model_type == "falcon" else {})).eval()
        extra = {"output_router_logits": True} if hasattr(stock.config, "router_aux_loss_coef") else {}
        batch = in_rows(texts, "right") | extra
        expected = run_step(stock, batch)
        for strategy in ("ring", "ulysses"):
            model = shared(stock, strategy=strategy, **options)
            assert_same_step(run_step(model, batch), expected)
            assert saved_tokens(model) >= 3 * 13 + 5, (model_type, spcore.explain(model))


def test_windows_sinks_latents_and_the_balancing_loss():
    run_ranks(check_families, 2, ["gpt_oss", "deepseek_v3", "mixtral"], {}, timeout=200)


@pytest.mark.full
def test_models_with_learned_positions_and_patches():
    run_ranks(check_families, 3, ["falcon", "gpt_neo", "gemma3_text", "qwen3_moe"], {"tile_mlp": True}, timeout=200)


def with_checkpoints(stock):
    batches = [in_rows(prompt_with_answers(length, [4, 5, 2]), "left") for length in (9, 14)]
    for reentrant in (False, True):
        model, reference = shared(stock), copy.deepcopy(stock)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        for each in (model, reference):
            sum(each(**batch).loss for batch in batches).backward()  # two trees are alive at once
        assert saved_tokens(model) >= 28
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            assert relative_error(ours.grad, theirs.grad) < 1e-4


def test_checkpoints_recompute_each_call_under_its_own_tree():
    run_ranks(with_checkpoints, 2, example_model("llama"), timeout=100)


class CountingRows(torch.overrides.TorchFunctionMode):
    """Notes how many rows each product with a weight of this shape has."""

    def __init__(self, weight, counts):
        super().__init__()
        self.weight, self.counts = weight, counts

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear and args[1].shape == self.weight.shape and args[0].ndim == 2:
            self.counts.append(len(args[0]))
        return function(*args, **(kwargs or {}))


def logprobs(stock):
    texts = prompt_with_answers(20, [5, 5, 5, 5])
    tokens = in_rows(texts, "right")["input_ids"]
    weights = torch.randn(4, 24, generator=torch.Generator().manual_seed(0))
    expected = stock(tokens).logits[:, :-1].log_softmax(-1).gather(2, tokens[:, 1:, None])[..., 0]
    (expected * weights).sum().backward()
    targets = tokens.roll(-1, 1).flatten()

    def by_number(model):
        with spcore.reduce_logits(model, lambda logits, n: logits.log_softmax(-1).gather(1, targets[n, None])[:, 0]):
            return model(tokens).logits[:, :-1]

    rows = []
    for score in (lambda model: spcore.token_logprobs(model, input_ids=tokens), by_number):
        model = shared(stock)
        model.zero_grad()
        with torch.no_grad():
            score(model)  # the guard has now tried the head
        given = []
        with CountingRows(model.lm_head.weight, given):  # a hook would keep the batch from sharing
            values = score(model)
        rows.append(sum(given))
        (values * weights).sum().backward()
        assert relative_error(values, expected) < 1e-5
        for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
            assert relative_error(ours.grad, theirs.grad) < 1e-4
    return rows


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_head_runs_once_for_each_shared_token(ranks):
    by_rank = run_ranks(logprobs, ranks, example_model("llama"), timeout=100)
    for rows in zip(*by_rank, strict=True):
        assert 40 <= sum(rows) <= 40 + 3 * ranks  # a node at the edge of a chunk is in both


def tiny_batches(stock):
    model = shared(stock)
    for texts in ([[5, 6], [5, 6], [5, 6]], [[5, 6, 7], [5, 6, 8]]):
        batch = in_rows(texts, "right")
        assert_same_step(run_step(model, batch), run_step(stock, batch))
        assert saved_tokens(model) == 2 * (len(texts) - 1)
    for keep in (1, torch.tensor([0, 2])):
        with torch.no_grad():
            actual, expected = (each(batch["input_ids"], logits_to_keep=keep).logits for each in (model, stock))
        assert relative_error(actual, expected) < 1e-5
    assert "shared prefixes save 2 of the batch's 6 tokens" in repr(spcore.explain(model))


def test_more_ranks_than_nodes():
    run_ranks(tiny_batches, 3, example_model("llama").double(), timeout=100)


def repeated(batch, times):
    """Each row and each image, `times` times over."""
    return {name: torch.cat([value] * times) for name, value in batch.items()}


def images(model_type):
    stock = example_model(model_type)
    single = example_batch(stock)
    batch = repeated(single, 3)
    rows = len(single["input_ids"])
    batch["input_ids"][rows : 2 * rows, -1] += 1
    model = shared(stock)
    assert_same_step(run_step(model, batch), run_step(stock, batch))
    towers = sorted(spcore.explain(model).towers, key=lambda tower: "language" in tower.name)
    vision, text = towers
    assert vision.saved_tokens == 2 * sum(vision.tokens)
    assert text.saved_tokens >= 2 * single["input_ids"].numel() - rows

    for name in batch.keys() & {"pixel_values", "pixel_values_videos"}:
        batch[name][-1] += 0.5  # the same text, and another image
    assert_same_step(run_step(model, batch), run_step(stock, batch))
    assert all(
        0 < saved < before.saved_tokens for saved, before in zip(saved_by_tower(model, towers), towers, strict=True)
    )


def saved_by_tower(model, like):
    by_name = {tower.name: tower.saved_tokens for tower in spcore.explain(model).towers}
    return [by_name[tower.name] for tower in like]


@pytest.mark.parametrize(
    ("model_type", "ranks"),
    [
        ("qwen3_vl", 2),
        pytest.param("qwen2_5_vl", 3, marks=pytest.mark.full),
        pytest.param("llava", 2, marks=pytest.mark.slow),
        pytest.param("gemma3", 2, marks=pytest.mark.full),
        pytest.param("qwen3_vl", 1, marks=pytest.mark.full),
    ],
)
def test_an_image_is_shared_and_encoded_once_only_if_its_pixels_are_the_same(model_type, ranks):
    example_model(model_type)  # imported before the ranks are forked
    run_ranks(images, ranks, model_type, timeout=200)
