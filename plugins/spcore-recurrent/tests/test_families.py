"""The types that are known by name equal stock, also where they keep their state in a way of their own."""

import copy
import inspect
import sys
from types import SimpleNamespace

import pytest
import torch
from recurrent_models import text
from spcore_recurrent import families
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import spcore
from spcore.testing import assert_same_step, check_family, check_generation, example_model, run_ranks, run_step

pytestmark = pytest.mark.timeout(300)

TYPES = tuple(families.examples)
ALL = [pytest.param(name, marks=pytest.mark.full) for name in TYPES]


def slowly_fading(model_type, **config):
    """So that a state that is lost, or that leaks into the next document, shows."""
    model = example_model(model_type, **config)
    for name, weight in model.named_parameters():
        if name.endswith(("time_decay", "recurrent_param")):
            weight.data = torch.linspace(-6, -1, len(weight))
        elif name.endswith("igate_preact.bias"):  # or xLSTM's normaliser would stay under its floor
            weight.data = torch.linspace(-5, 0, len(weight))
    return model


def parallel(stock, **options):
    return spcore.parallelize(copy.deepcopy(stock), keep_logits=True, **options)


def stock_step(stock, batch):
    return run_step(copy.deepcopy(stock), batch)  # RecurrentGemma keeps a part of the graph, which cannot be copied


def modeling_of(model):
    return sys.modules[type(model).__module__]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("model_type", TYPES)
def test_a_packed_batch(model_type):
    check_family(slowly_fading(model_type), ranks=2, strategies=["ring"], cases=["packed"])


@pytest.mark.slow
@pytest.mark.every_version
@pytest.mark.parametrize("model_type", TYPES)
def test_generation(model_type):
    stock = slowly_fading(model_type)
    if "cache_params" in inspect.signature(stock.forward).parameters:
        pytest.skip("this version of generate takes all tokens for new ones beside `cache_params`")
    check_generation(stock, ranks=2, new_tokens=2, strategy="ring")


@pytest.mark.slow
def test_a_padded_batch_under_the_all_to_all_and_a_rank_without_tokens():
    tokens = text(14)["input_ids"].repeat(2, 1)
    mask = torch.stack([torch.arange(14) > 8, torch.arange(14) < 11]).long()
    padded = {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask * mask.roll(1) == 0, -100)}
    cases = [(slowly_fading(model_type), "ulysses", padded) for model_type in TYPES]
    # With xLSTM's input gate open, the gradient of a first token's query is mostly rounding, in stock too.
    cases += [(example_model(model_type), "ring", text(2)) for model_type in TYPES]
    expected = [stock_step(stock, batch) for stock, _, batch in cases]

    def on_rank():
        for (stock, strategy, batch), step in zip(cases, expected, strict=True):
            assert_same_step(run_step(parallel(stock, strategy=strategy), batch), step)

    run_ranks(on_rank, 3)


@pytest.mark.parametrize("model_type", ALL)
def test_training_everywhere(model_type):
    check_family(slowly_fading(model_type), ranks=(2, 3))
    check_family(slowly_fading(model_type), ranks=4, strategies=["hybrid"], cases=["plain", "packed"])


@pytest.mark.parametrize("model_type", ALL)
def test_generation_everywhere(model_type):
    check_generation(slowly_fading(model_type), ranks=3, strategy="ring")
    check_generation(slowly_fading(model_type), ranks=2, strategy="ulysses", new_tokens=3)


class LargestTensor(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if type(result) is torch.Tensor:
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.slow
def test_more_ranks_than_heads_share_the_work_and_nothing_is_square():
    """With one head and narrow layers, the recurrence's products are much of the work."""
    length = 768
    one_head = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 48}
    stocks = [
        slowly_fading("minimax", **one_head, layer_types=["linear_attention"], block_size=128),
        slowly_fading("xlstm", num_hidden_layers=1, num_heads=1, chunk_size=128),
    ]

    def measure(model):
        with torch.no_grad(), FlopCounterMode(display=False) as flops, LargestTensor() as tensors:
            logits = model(text(length)["input_ids"], use_cache=False).logits
        return logits, flops.get_total_flops(), tensors.largest

    expected = [measure(stock) for stock in stocks]

    def on_rank():
        for stock, (stock_logits, stock_flops, _) in zip(stocks, expected, strict=True):
            logits, flops, largest = measure(parallel(stock))
            torch.testing.assert_close(logits, stock_logits, atol=1e-3, rtol=1e-4)
            assert flops < 0.42 * stock_flops and largest < length * length / 3

    run_ranks(on_rank, 3)


@pytest.mark.parametrize(("model_type", "length"), [("recurrent_gemma", 66), ("rwkv", 66), ("xlstm", 35)])
def test_a_state_is_carried_from_piece_to_piece(model_type, length):
    stock = slowly_fading(model_type)
    assert_same_step(run_step(parallel(stock), text(length)), stock_step(stock, text(length)))


def test_recurrent_gemma_restarts_at_documents_that_only_offsets_mark():
    stock = slowly_fading("recurrent_gemma")
    tokens = text(9)["input_ids"]
    expected = torch.cat([stock(part, use_cache=False).logits for part in tokens.split([4, 1, 4], dim=1)], dim=1)
    model = parallel(slowly_fading("recurrent_gemma"))
    assert_close(model(tokens, cu_seq_lens_q=torch.tensor([0, 4, 5, 9])).logits, expected)


def test_zaya_pads_after_its_biases():
    stock = slowly_fading("zaya", attention_bias=True, cca_time0=3, num_hidden_layers=1, layer_types=["hybrid"])
    assert_same_step(run_step(parallel(stock), text(9)), stock_step(stock, text(9)))
    batch = {**text(9), "attention_mask": torch.ones(1, 1, 9, 9, dtype=torch.bool).tril().triu(-2)}
    assert_close(parallel(stock)(**batch).logits, stock(**batch).logits)


@pytest.mark.parametrize("model_type", ["rwkv", "xlstm", "minimax"])
@torch.no_grad()
def test_a_models_own_state(model_type):
    """The one that a split call returns is a split cache. A stock one is continued whole."""
    stock = slowly_fading(model_type).eval()
    model = parallel(stock)
    tokens = text(9)["input_ids"]
    prompt, rest = tokens.split([5, 4], dim=1)
    expected = stock(tokens).logits[:, 5:]
    first = stock(prompt, use_cache=True)
    _, name = first.keys()

    assert_close(model(rest, **{name: first[name]}, use_cache=True).logits, expected)
    _, state = model(prompt, return_dict=False)
    assert isinstance(state, spcore.SplitCache)
    with spcore.unsplit(model), pytest.raises(spcore.SpcoreError, match="one rank's share"):
        model(rest, **{name: state})
    second = model(rest, **{name: state})
    assert second[1] is state
    assert_close(second.logits, expected)
    with pytest.raises(spcore.SpcoreError, match="it had labels"):
        model(rest, **{name: getattr(model(prompt, labels=prompt), name)})


@pytest.mark.parametrize("model_type", ["rwkv", "xlstm"])
def test_generate_continues_a_cache_under_the_name_that_it_returned(model_type):
    stock = slowly_fading(model_type).eval()
    model = parallel(stock)
    settings = {"min_new_tokens": 2, "max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
    first = model.generate(text(5)["input_ids"], **settings)
    *_, name = first.keys()
    tokens = torch.cat([first.sequences, text(3)["input_ids"]], dim=1)
    second = model.generate(tokens, attention_mask=torch.ones_like(tokens), **{name: first[name]}, **settings)
    assert_close(second.logits, stock.generate(tokens, use_cache=False, **settings).logits)


@torch.no_grad()
def test_xlstm_evaluates_a_long_input_in_one_pass():
    stock = slowly_fading("xlstm", max_inference_chunksize=4).eval()
    model = spcore.parallelize(copy.deepcopy(stock))
    output = model(**text(11))
    assert_close(output.loss, stock(**text(11)).loss)
    assert model.config.max_inference_chunksize == 4 and model.backbone.config is model.config


def test_rwkvs_kernel_gets_whole_documents_that_fit_it(monkeypatch, caplog):
    """The double has the CUDA kernel's limits: no gradient for a state, a longest input, and 32 channels at a time."""
    from spcore_recurrent.families import rwkv

    stock = slowly_fading("rwkv", attention_hidden_size=96)
    expected = {length: stock_step(stock, text(length)) for length in (12, 13)}
    modeling = modeling_of(stock)
    shapes = []

    def kernel(time_decay, time_first, key, value, state=None, return_state=False):
        assert state is None
        shapes.append(key.shape[1:])
        return modeling.rwkv_linear_attention_cpu(time_decay, time_first, key, value, None, return_state)

    def on_rank():
        monkeypatch.setattr(modeling, "rwkv_linear_attention", kernel)
        monkeypatch.setattr(rwkv, "_kernel_length", lambda key: 12)
        model = parallel(stock, strategy="ring")
        for length, step in expected.items():
            assert_same_step(run_step(model, text(length)), step)
        assert "slow PyTorch loop" in caplog.text
        return shapes

    assert run_ranks(on_rank, 2) == [[(12, 32)] * 2, [(12, 64)] * 2]


class FusedBackend(nn.Module):
    """As in mlstm_kernels: other names, only whole chunks, and no gradient for a state."""

    def __init__(self, stock):
        super().__init__()
        self.run = stock.forward
        self.config = SimpleNamespace(chunkwise_kernel="chunkwise--triton_xl_chunk", chunk_size=4, mode="train")

    def forward(self, q, k, v, i, f, c_initial=None, n_initial=None, m_initial=None, return_last_states=None):
        assert q.shape[2] % 4 == 0
        states = [None if state is None else state.detach() for state in (c_initial, n_initial, m_initial)]
        return self.run(q, k, v, i, f, *states)


def test_xlstms_fused_backend_gets_whole_documents(monkeypatch):
    from spcore_recurrent.families import xlstm

    stock = slowly_fading("xlstm", num_hidden_layers=1)
    expected = stock_step(stock, text(38))
    layer = stock.backbone.blocks[0].mlstm_layer
    layer.mlstm_backend = backend = FusedBackend(layer.mlstm_backend)
    renamed = dict(zip(*xlstm._INPUT_NAMES, strict=True))
    backend.register_forward_pre_hook(
        lambda module, args, kwargs: (args, {renamed.get(name, name): value for name, value in kwargs.items()}),
        with_kwargs=True,
    )
    run_ranks(lambda: assert_same_step(run_step(parallel(stock, strategy="ring"), text(38)), expected), 2)

    model = parallel(stock)
    with monkeypatch.context() as patch, pytest.raises(spcore.UnsupportedModelError, match="sigmoid input gate"):
        patch.setattr(model.backbone.blocks[0].mlstm_layer.mlstm_backend.config, "chunkwise_kernel", "triton_siging")
        model(**text(9))
    monkeypatch.setitem(renamed, "c_initial", "q")
    with pytest.raises(spcore.UnsupportedModelError, match="Uninstall the xlstm package"):
        model(**text(9))


def test_a_shift_beyond_the_halo_is_refused():
    stock = slowly_fading("rwkv")
    stock.rwkv.blocks[1].feed_forward.time_shift = nn.ZeroPad2d((0, 0, 2, -2))
    with pytest.raises(spcore.UnsupportedModelError, match="mixes tokens"):
        spcore.parallelize(stock)
