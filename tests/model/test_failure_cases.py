"""The ways in which sequence parallelism is known to go wrong for dense decoders."""

import copy
import itertools
from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import spcore
from spcore.testing import Step, assert_same_step, example_model, run_ranks, run_step
from spcore.testing.comparison import relative_error
from spcore.testing.families import enable_checkpointing


def labelled(ids, **others):
    return {"input_ids": ids, "labels": ids, **others}


def gradients(model):
    return Step({}, {name: parameter.grad for name, parameter in model.named_parameters()})


@pytest.mark.slow
def test_one_target_at_any_position_counts(tokens, exact):
    ids = tokens()
    batches = [{"input_ids": ids, "labels": ids.masked_fill(torch.arange(16) != at, -100)} for at in (1, 4, 8, 12, 15)]
    run_ranks(exact, 2, example_model("llama").double(), batches[0])
    run_ranks(exact, 2, example_model("llama"), *batches[1:])


def test_a_shard_without_targets(tokens, exact):
    ids = tokens()
    run_ranks(
        exact, 2, example_model("llama"), {"input_ids": ids, "labels": ids.masked_fill(torch.arange(16) < 12, -100)}
    )


def test_no_target_at_all_gives_nan_and_zero_gradients_as_stock_does(tokens):
    batch = {"input_ids": tokens(), "labels": torch.full((1, 16), -100)}
    stock = example_model("llama")
    for step in [run_step(stock, batch), *run_ranks(lambda: run_step(spcore.parallelize(stock), batch), 2)]:
        assert step.outputs["loss"].isnan()
        assert all(grad is not None and not grad.any() for grad in step.gradients.values())


@pytest.mark.parametrize(
    "lengths", [(5, 7, 4), *(pytest.param(case, marks=pytest.mark.slow) for case in [(8, 8), (1, 1, 14)])]
)
def test_packed_documents_equal_separate_runs(tokens, lengths):
    stock, ids = example_model("mistral"), tokens()
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    weights = torch.randn(1, 16, 128, generator=torch.Generator().manual_seed(0))
    logits = torch.cat([stock(part, use_cache=False).logits for part in ids.split(lengths, 1)], 1)
    (logits * weights).sum().backward()
    expected = Step({"logits": logits.detach()}, gradients(stock).gradients)
    ragged = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": 14, "max_length_k": 14}
    markings = [
        {"position_ids": positions},
        {"position_ids": positions, "attention_mask": torch.ones_like(ids)},
        {"position_ids": positions, **ragged},
        ragged,
    ]

    def main():
        for strategy, marking in itertools.product(("ulysses", "ring"), markings):
            model = spcore.parallelize(copy.deepcopy(stock), strategy=strategy)
            logits = model(ids, **marking).logits
            (logits * weights).sum().backward()
            assert_same_step(Step({"logits": logits.detach()}, gradients(model).gradients), expected)

    run_ranks(main, 2)


def test_packing_beside_padding(tokens):
    stock, ids = example_model("llama").eval(), tokens()
    mask = torch.tensor([[0] * 3 + [1] * 11 + [0] * 2])
    positions = torch.tensor([[1] * 3 + [*range(5), *range(6)] + [0] * 2])
    expected = torch.cat([stock(ids[:, 3:8]).logits, stock(ids[:, 8:14]).logits], 1).detach()
    for logits in run_ranks(lambda: spcore.parallelize(stock)(ids, mask, positions).logits.detach(), 2):
        assert relative_error(logits[:, 3:14], expected) < 1e-5


@pytest.mark.parametrize("window", [2, 4, 12])
def test_windows(tokens, exact, window):
    run_ranks(exact, 2, example_model("mistral", sliding_window=window), labelled(tokens()))


def test_padding_on_either_side_and_in_between(tokens, exact):
    ids, position = tokens(2), torch.arange(16).expand(2, -1)
    masks = [position >= 12, position < 3, position % 3 != 1, torch.stack([position[0] < 0, position[0] >= 0])]
    # The first real token's label is scored too: it is predicted from a position that sees nothing.
    batches = [{"input_ids": ids, "attention_mask": m.long(), "labels": ids.masked_fill(~m, -100)} for m in masks]
    run_ranks(partial(exact, keep_logits=True), 2, example_model("llama"), *batches)


@pytest.mark.slow
def test_four_dimensional_masks(tokens, exact):
    generator, ids = torch.Generator().manual_seed(0), tokens(2)
    allowed = (torch.rand(2, 6, 16, 16, generator=generator) < 0.5) | torch.eye(16, dtype=torch.bool)
    lowest = torch.finfo(torch.float32).min
    masks = [
        allowed,
        allowed[:, :1],
        torch.ones(1, 1, 16, 16, dtype=torch.bool).tril(3),
        torch.where(allowed[:, :1], 0.0, lowest),
        torch.randn(2, 6, 16, 16, generator=generator).masked_fill(~allowed, -torch.inf),
        (torch.arange(16) > 2).expand(2, 1, 1, 16),
    ]
    run_ranks(exact, 3, example_model("llama"), *(labelled(ids, attention_mask=mask) for mask in masks))


def test_a_decoder_asked_to_be_bidirectional(tokens, exact):
    run_ranks(exact, 2, example_model("mistral"), labelled(tokens(), is_causal=False))


@pytest.mark.parametrize(
    ("ranks", "heads", "kv_heads"),
    [
        (1, 6, 2),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [(4, 6, 2), (8, 28, 4)]),
        *(pytest.param(*case, marks=pytest.mark.full) for case in [(4, 28, 4), (8, 6, 2)]),
    ],
)
def test_any_shape(tokens, exact, ranks, heads, kv_heads):
    stock = example_model("llama", hidden_size=heads * 4, num_attention_heads=heads, num_key_value_heads=kv_heads)
    batches = [labelled(tokens(*shape)) for shape in ((1, 17), (1, 3), (3, 13))]
    batches.append({"input_ids": tokens(1, 2)})  # no labels: they would score only the token that has a single key
    run_ranks(partial(exact, strategies=("ulysses", "ring", "hybrid")), ranks, stock, *batches)


@pytest.mark.parametrize(("length", "window"), [(1, 6), (16, 1)])
def test_queries_with_a_single_key(tokens, length, window):
    # Outputs only: with one key, the gradients of the queries and keys are nothing but rounding noise.
    stock, batch = example_model("mistral", sliding_window=window), {"input_ids": tokens(1, length)}
    for step in run_ranks(lambda: run_step(spcore.parallelize(stock), batch, backward=False), 3):
        assert_same_step(step, run_step(stock, batch, backward=False))


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_a_module_that_contradicts_its_mask_follows_stock(tokens, exact, implementation):
    stock = example_model("gemma", use_bidirectional_attention=True)
    stock.set_attn_implementation(implementation)
    run_ranks(exact, 2, stock, labelled(tokens()))


def test_without_torch_distributed(tokens):
    stock, batch = example_model("llama"), labelled(tokens())
    assert_same_step(run_step(spcore.parallelize(copy.deepcopy(stock)), batch), run_step(stock, batch))


def test_shapes_and_modes_that_change(tokens):
    def steps(model):
        with torch.inference_mode():
            model.eval()(tokens())
        first = run_step(model.train(), labelled(tokens()))
        evaluated = run_step(model.eval(), {"input_ids": tokens(3, 13)}, backward=False)
        return first, evaluated, run_step(model.train(), labelled(tokens()))

    stock = example_model("llama")
    for actual in run_ranks(lambda: steps(spcore.parallelize(stock)), 2):
        for step, expected in zip(actual, steps(stock), strict=True):
            assert_same_step(step, expected)


def checkpoint_each_forward(model):
    for layer in model.model.layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)


def wrap_children(model):
    for layer in model.model.layers:
        layer.self_attn, layer.mlp = checkpoint_wrapper(layer.self_attn), checkpoint_wrapper(layer.mlp)


@pytest.mark.parametrize(
    "enable",
    [
        enable_checkpointing,
        pytest.param(partial(enable_checkpointing, reentrant=True), marks=pytest.mark.slow),
        pytest.param(checkpoint_each_forward, marks=pytest.mark.slow),
        pytest.param(wrap_children, marks=pytest.mark.slow),
    ],
)
def test_two_forwards_then_one_backward_with_checkpointing(tokens, enable):
    def step(model):
        enable(model)
        batches = labelled(tokens(1, 16)), labelled(tokens(2, 11)), labelled(tokens(1, 2))
        sum(model(**batch, use_cache=False).loss for batch in batches).backward()
        return gradients(model)

    def main():
        expected = step(example_model("qwen2"))
        for strategy in ("ulysses", "ring"):
            assert_same_step(step(spcore.parallelize(example_model("qwen2"), strategy=strategy)), expected)

    example_model("qwen2")
    run_ranks(main, 3)


def test_a_prompt_passed_in_gets_its_gradient_on_every_rank(tokens):
    def step(model):
        prompt = torch.randn(1, 4, 48, generator=torch.Generator().manual_seed(0)).requires_grad_()
        embeds = torch.cat([prompt, model.get_input_embeddings()(tokens(1, 12))], dim=1)
        model(inputs_embeds=embeds, labels=tokens()).loss.backward()
        return Step({}, {**gradients(model).gradients, "prompt": prompt.grad})

    stock = example_model("llama")
    for actual in run_ranks(lambda: step(spcore.parallelize(stock)), 3):
        assert_same_step(actual, step(copy.deepcopy(stock)))


@pytest.mark.slow
def test_hidden_states_and_logits_to_keep(tokens, exact):
    ids = tokens(2, 40)
    batches = [{"input_ids": ids, "logits_to_keep": keep} for keep in (1, 20, torch.tensor([30, 2, 2, -1]))]
    batches += [{"input_ids": ids, "output_hidden_states": True}, {"input_ids": ids, "return_dict": False}]
    batches.append({"input_ids": ids, "logits_to_keep": 5, "labels": ids[:, -5:]})
    run_ranks(exact, 3, example_model("llama"), *batches)


@pytest.mark.parametrize("head", ["", "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering"])
def test_other_heads(tokens, exact, head):
    config = example_model("llama", classifier_dropout=0.0).config
    stock = getattr(transformers, f"AutoModel{head}").from_config(config)
    mask = (torch.arange(16) < torch.tensor([[16], [9]])).long()
    targets = {
        "ForSequenceClassification": {"labels": torch.tensor([0, 1])},
        "ForTokenClassification": {"labels": (tokens(2) % 2).masked_fill(mask == 0, -100)},
        "ForQuestionAnswering": {"start_positions": torch.tensor([3, 1]), "end_positions": torch.tensor([12, 7])},
    }
    run_ranks(exact, 2, stock, {"input_ids": tokens(2) * mask, "attention_mask": mask, **targets.get(head, {})})


def test_the_inner_model_may_be_called_directly(tokens):
    def step(model):
        hidden = model.model(tokens(), use_cache=False).last_hidden_state
        assert type(hidden) is torch.Tensor
        model.lm_head(hidden).square().mean().backward()
        return gradients(model)

    stock = example_model("llama")
    for actual in run_ranks(lambda: step(spcore.parallelize(stock)), 2):
        assert_same_step(actual, step(copy.deepcopy(stock)))


def test_subgroups_train_on_their_own_batches(tokens):
    def main():
        mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "sequence"))
        batch = labelled(tokens(1, 10 + mesh["data"].get_local_rank()))
        expected = run_step(stock, batch)
        assert_same_step(run_step(spcore.parallelize(stock, mesh["sequence"]), batch), expected)

    stock = example_model("llama")
    run_ranks(main, 4)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2, 4])
@pytest.mark.parametrize("precision", ["bfloat16", "autocast"])
def test_low_precision_is_at_most_twice_as_far_from_float64_as_stock(tokens, ranks, precision):
    stock, batch = example_model("llama"), labelled(tokens(1, 96))
    truth = run_step(copy.deepcopy(stock).double(), batch)

    def errors(model):
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"):
            output = model(**batch, use_cache=False)
        output.loss.backward()
        flat = [torch.cat([g.flatten() for g in s.gradients.values()]) for s in (gradients(model), truth)]
        return relative_error(*flat), abs(output.loss.item() - truth.outputs["loss"].item())

    stock = stock.bfloat16() if precision == "bfloat16" else stock
    allowed, _ = errors(copy.deepcopy(stock))
    for gradient_error, loss_error in run_ranks(lambda: errors(spcore.parallelize(stock, strategy="ring")), ranks):
        assert gradient_error <= 2 * allowed
        assert loss_error < 0.02


def test_replicated_random_draws_agree_whatever_the_ranks_seeds(tokens):
    def main():
        model = spcore.parallelize(stock)
        torch.manual_seed(dist.get_rank())
        first, second = (run_step(model, labelled(tokens())) for _ in range(2))
        torch.manual_seed(dist.get_rank())
        enable_checkpointing(model)
        assert_same_step(run_step(model, labelled(tokens())), first)
        return first.outputs["loss"].item(), second.outputs["loss"].item(), dropped[0].detach()

    stock, dropped = example_model("gpt_neox", hidden_dropout=0.3), []
    stock.gpt_neox.emb_dropout.register_forward_hook(lambda module, args, output: dropped.append(output))
    (first, second, mask), (*losses, other_mask) = run_ranks(main, 2)
    assert [first, second] == losses and first != second
    assert torch.equal(mask, other_mask) and not mask.all()


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for tensor in torch.utils._pytree.tree_leaves(result):
            if type(tensor) is torch.Tensor:
                self.elements = max(self.elements, tensor.untyped_storage().nbytes() // tensor.element_size())
        return result


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ulysses", "ring"])
def test_a_rank_does_its_share_and_builds_nothing_quadratic(tokens, strategy):
    length, stock = 1536, example_model("mistral", vocab_size=1024, sliding_window=100)
    batch = labelled(tokens(1, length), use_cache=False)

    def measure(model):
        saved = {}

        def note(tensor):
            if not isinstance(tensor, torch.nn.Parameter):
                saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with FlopCounterMode(display=False) as flops, Largest() as largest:
            with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                loss = model(**batch).loss
            loss.backward()
        return flops.get_total_flops(), sum(saved.values()), largest.elements

    whole_flops, whole_saved, whole_largest = measure(copy.deepcopy(stock))
    assert whole_largest >= length * length
    for flops, saved, largest in run_ranks(lambda: measure(spcore.parallelize(stock, strategy=strategy)), 3):
        assert flops < 1.05 * whole_flops / 3
        assert saved < whole_saved / 3
        assert largest <= length * 1024 / 8


def test_every_tensor_given_to_a_collective_is_contiguous(tokens, exact, monkeypatch):
    seen = []

    def watching(name):
        function = getattr(dist, name)

        def watched(*args, **kwargs):
            leaves = torch.utils._pytree.tree_leaves(args)
            seen.extend(t.is_contiguous() for leaf in leaves if torch.is_tensor(t := getattr(leaf, "tensor", leaf)))
            return function(*args, **kwargs)

        return watched

    gathers = [name for name in ("all_gather", "all_gather_into_tensor", "all_gather_single") if hasattr(dist, name)]
    for name in ("batch_isend_irecv", "all_reduce", "broadcast", *gathers):
        monkeypatch.setattr(dist, name, watching(name))

    def main():
        exact(stock, labelled(tokens(2, 9), output_hidden_states=True), strategies=["hybrid"], keep_logits=True)
        return seen

    stock = example_model("llama")
    assert all(len(flags) > 20 and all(flags) for flags in run_ranks(main, 4))


def test_checkpointed_training_ignores_use_cache_and_so_stays_packed(tokens, exact):
    stock = example_model("llama")
    enable_checkpointing(stock)
    run_ranks(exact, 2, stock, labelled(tokens(), position_ids=torch.arange(16)[None] % 6, use_cache=True))


def test_the_mask_may_be_overwritten_before_the_backward_pass(tokens):
    def step(model):
        mask = torch.arange(16)[None] % 3 != 1
        loss = model(**labelled(tokens()), attention_mask=mask, use_cache=False).loss
        mask.fill_(True)
        loss.backward()
        return gradients(model)

    stock = example_model("llama")
    for actual in run_ranks(lambda: step(spcore.parallelize(stock)), 2):
        assert_same_step(actual, step(copy.deepcopy(stock)))


@pytest.mark.parametrize("trainable", [torch.nn.Parameter, torch.Tensor.requires_grad_])
def test_a_weight_that_a_hook_brings_in_gets_its_gradient(tokens, trainable):
    def step(model):
        vector, matrix = trainable(torch.linspace(-1, 1, 48)[None, None].clone()), trainable(torch.eye(48))
        model.model.layers[0].register_forward_hook(lambda layer, args, output: output @ matrix + vector)
        # Leaves that are activations, whole and of uneven shards, are left alone.
        model.model.embed_tokens.requires_grad_(False)
        model.enable_input_require_grads()
        model.model.layers[0].self_attn.o_proj.register_forward_hook(lambda *args: args[2].detach().requires_grad_())
        model(**labelled(tokens(1, 17)), use_cache=False).loss.backward()
        return Step({}, {**gradients(model).gradients, "vector": vector.grad, "matrix": matrix.grad})

    stock = example_model("llama")
    for actual in run_ranks(lambda: step(spcore.parallelize(stock)), 2):
        assert_same_step(actual, step(copy.deepcopy(stock)))


def test_a_tuple_loses_only_its_logits(tokens):
    stock, batch = example_model("mixtral"), labelled(tokens(), output_router_logits=True, return_dict=False)
    expected = stock(**batch, use_cache=False)
    loss, aux_loss, logits, *_ = spcore.parallelize(stock)(**batch)
    torch.testing.assert_close((loss, aux_loss), expected[:2])
    assert logits is None


def test_a_masked_lm_keeps_its_logits(tokens):
    config = transformers.DistilBertConfig(vocab_size=128, dim=16, n_layers=1, n_heads=2, hidden_dim=16)
    stock = transformers.DistilBertForMaskedLM(config).eval()
    expected = stock(**labelled(tokens())).logits
    torch.testing.assert_close(spcore.parallelize(stock)(**labelled(tokens())).logits, expected)
