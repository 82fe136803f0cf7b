import itertools
import math
from dataclasses import dataclass, field, replace

import pytest
import torch
import torch.distributed as dist

from spcore import AttentionConfig, RankMismatchError, SpcoreError, distributed_attention, gather_tokens, split_tokens
from spcore.attention.planning import planner
from spcore.testing import run_ranks

MASKINGS = ("none", "causal", "local", "symmetric", "asymmetric")
POSITIONS = ("none", "rotate_half", "rotate_every_other", "alibi")
ORDERS = ("contiguous", "zigzag", "balanced")
SIX_SLOPES = [2**-2, 2**-4, 2**-6, 2**-8, 2**-1, 2**-3]
RAGGED = (5, 0, 11, 1, 6)


def rotated(x, positions, frequencies, config):
    """By complex multiplication."""
    half = config.rotary_size // 2
    first = torch.arange(half) * (1 if config.positions == "rotate_half" else 2)
    second = first + (half if config.positions == "rotate_half" else 1)
    turned = torch.complex(x[..., first], x[..., second]) * torch.exp(1j * positions[:, None, None] * frequencies)
    return x.index_copy(-1, first, turned.real).index_copy(-1, second, turned.imag)


def oracle(q, k, v, config, lengths=None, mask=None, frequencies=None, slopes=None, sinks=None):
    if lengths is None:
        lengths = (q.shape[1],)
    elif q.ndim == 3:
        return oracle(q[None], k[None], v[None], config, lengths, mask, frequencies, slopes, sinks)[0]
    positions = torch.cat([torch.arange(n) for n in lengths]).double()
    sequence = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    distance = positions[:, None] - positions
    if config.positions.startswith("rotate"):
        if frequencies is None:
            frequencies = config.rotary_theta ** -(torch.arange(0, config.rotary_size, 2).double() / config.rotary_size)
        q, k = rotated(q, positions, frequencies, config), rotated(k, positions, frequencies, config)
    k, v = (t.repeat_interleave(config.heads // config.kv_heads, dim=2) for t in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * config.scale
    if config.softcap:
        scores = config.softcap * torch.tanh(scores / config.softcap)
    if config.positions == "alibi":
        slopes = torch.tensor(SIX_SLOPES) if slopes is None else slopes
        scores = scores - slopes[:, None, None] * distance.abs()
    visible = sequence[:, None] == sequence
    if config.masking in ("causal", "local"):
        visible = visible & (distance >= 0) & (distance < (config.window or math.inf))
    elif config.masking == "symmetric":
        visible = visible & mask[..., None, :, None] & mask[..., None, None, :]
    elif config.masking == "asymmetric":
        mask = mask[:, None] if mask.ndim == 3 else mask
        visible, scores = (visible & mask, scores) if mask.dtype == torch.bool else (visible, scores + mask)
    weights = scores.exp() * visible
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("bhqk,bkhd->bqhd", weights / torch.where(total > 0, total, 1), v)


@dataclass
class Case:
    config: AttentionConfig
    lengths: tuple | None = None
    shape: tuple = (2, 19)
    extras: dict = field(default_factory=dict)

    def __post_init__(self):
        torch.manual_seed(0)
        config = self.config
        self.shape = self.shape if self.lengths is None else (sum(self.lengths),)
        sizes = ((config.heads, config.head_size), (config.kv_heads, config.head_size))
        self.q, self.k = (torch.randn(*self.shape, *size).to(config.dtype) for size in sizes)
        self.v = torch.randn(*self.shape, config.kv_heads, config.value_size).to(config.dtype)
        self.grad = torch.randn(*self.shape, config.heads, config.value_size).to(config.dtype)
        if config.masking == "symmetric":
            self.extras.setdefault("mask", torch.rand(self.shape) > 0.3)
        if config.masking == "asymmetric" and "mask" not in self.extras:
            self.extras["mask"] = torch.rand(*self.shape, self.shape[-1]) > 0.5
            self.extras["mask"][..., 3, :] = False
        self.trained = {}
        if config.trained_frequencies:
            self.trained["frequencies"] = torch.rand(config.rotary_size // 2).double()
        if config.sinks:
            self.trained["sinks"] = torch.randn(config.heads).double()

    def expected(self):
        whole = {"q": self.q, "k": self.k, "v": self.v, **self.trained}
        leaves = {name: tensor.double().clone().requires_grad_() for name, tensor in whole.items()}
        out = oracle(**leaves, config=self.config, lengths=self.lengths, **self.extras)
        out.backward(self.grad.double())
        return {"out": out.detach(), **{name: leaf.grad for name, leaf in leaves.items()}}

    def actual(self, order="contiguous", group=None, split=None, **options):
        where = {"group": group, "lengths": self.lengths, "order": order}
        split = split or (lambda tensor: split_tokens(tensor, **where))
        shards = {name: split(getattr(self, name)).requires_grad_() for name in "qkv"}
        trained = {name: tensor.clone().requires_grad_() for name, tensor in self.trained.items()}
        out = distributed_attention(**shards, config=self.config, **where, **trained, **self.extras, **options)
        assert out.dtype == self.config.output_dtype
        out.backward(split(self.grad).to(out.dtype))
        for leaf in trained.values() if dist.is_initialized() else ():
            dist.all_reduce(leaf.grad, group=group)
        results = {"out": out.detach(), **{name: leaf.grad for name, leaf in shards.items()}}
        whole = {name: gather_tokens(tensor, **where) for name, tensor in results.items()}
        return {**whole, **{name: leaf.grad for name, leaf in trained.items()}}

    def errors(self, expected=None, **options):
        actual, expected = self.actual(**options), expected or self.expected()
        return {name: float((actual[name] - value).norm() / value.norm()) for name, value in expected.items()}

    def check(self, expected=None, tolerance=1e-11, **options):
        errors = self.errors(expected, **options)
        assert all(error < tolerance for error in errors.values()), (errors, self.config, self.lengths, options)


def make_config(masking="causal", positions="none", **settings):
    window = {"window": 4} if masking == "local" else {}
    settings = {"kv_heads": 2, "dtype": torch.float64, **window, **settings}
    return AttentionConfig(6, 8, masking=masking, positions=positions, **settings)


def product():
    for masking, positions, everything, lengths in itertools.product(MASKINGS, POSITIONS, (0, 1), (None, RAGGED)):
        settings = {"softcap": 1.5, "sinks": True, "value_size": 5, "scale": 0.5} if everything else {}
        if positions.startswith("rotate"):
            settings.update({"rotary_size": 4, "trained_frequencies": True} if everything else {"rotary_theta": 50.0})
        yield Case(make_config(masking, positions, **settings), lengths)


def check_product(ranks, strategies, every):
    cases = [(case, case.expected()) for case in list(product())[::every]]

    def run():
        for index, (case, expected) in enumerate(cases):
            for turn, strategy in enumerate(strategies):
                case.check(expected, order=ORDERS[(index + turn) % 3], strategy=strategy)

    run_ranks(run, ranks)


def test_masks_and_positions_without_ranks():
    for case in product():
        case.check()


@pytest.mark.parametrize(("ranks", "strategies", "every"), [(2, ("ulysses", "ring"), 3), (4, ("hybrid",), 7)])
def test_a_sample_of_masks_positions_and_strategies(ranks, strategies, every):
    check_product(ranks, strategies, every)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "strategies"), [(2, ("ulysses", "ring")), (3, ("ulysses", "ring")), (4, ("hybrid",))]
)
def test_all_masks_positions_and_strategies(ranks, strategies):
    check_product(ranks, strategies, 1)


@pytest.mark.slow
def test_every_form_of_mask_and_slopes():
    torch.manual_seed(1)
    additive = torch.randn(2, 6, 19, 19).double().masked_fill(torch.rand(2, 6, 19, 19) > 0.7, -math.inf)
    padding = torch.arange(19) < torch.tensor([[19], [7]])
    cases = [
        Case(make_config("asymmetric", "alibi"), extras={"mask": additive, "slopes": torch.rand(6).double()}),
        Case(make_config("asymmetric"), extras={"mask": additive[0, 0]}),
        Case(make_config("asymmetric"), extras={"mask": additive[:1] > 0}),
        Case(make_config("asymmetric"), extras={"mask": torch.ones(19, 19, dtype=torch.bool).triu().tril(5)}),
        Case(make_config("symmetric"), extras={"mask": padding}),
        Case(make_config("symmetric"), extras={"mask": padding[1]}),
    ]
    run_ranks(lambda: [case.check(strategy=strategy) for case in cases for strategy in ("ulysses", "ring")], 3)


@pytest.mark.slow
def test_shards_that_the_caller_cut_and_ranks_without_tokens():
    config = make_config("causal", "rotate_half", trained_frequencies=True, sinks=True)

    def run():
        rank = dist.get_rank()
        for strategy in ("ulysses", "ring", "hybrid"):
            Case(config).check(strategy=strategy, split=lambda t: t.split([2, 0, 14, 3], dim=1)[rank])
            Case(config, RAGGED).check(strategy=strategy, split=lambda t: t.split([0, 20, 1, 2])[rank])
            megatron = lambda t: torch.cat([t.chunk(8, dim=1)[i] for i in (rank, 7 - rank)], dim=1)  # noqa: E731
            Case(config, shape=(2, 16)).check(strategy=strategy, order="zigzag", split=megatron)
            for order in ORDERS:
                Case(config, shape=(2, 3)).check(strategy=strategy, order=order)
        pairs = [dist.new_group([0, 2]), dist.new_group([1, 3])]
        Case(config, shape=(1, 9 + rank % 2)).check(group=pairs[rank % 2], order="zigzag")

    run_ranks(run, 4)


def test_split_and_gather():
    def run():
        rank, tokens = dist.get_rank(), torch.arange(12)
        assert split_tokens(tokens[None]).tolist() == [[[0, 1, 2, 3, 4, 5]], [[6, 7, 8, 9, 10, 11]]][rank]
        zigzag = split_tokens(tokens, lengths=torch.tensor([8, 4]), order="zigzag")
        assert zigzag.tolist() == [[0, 1, 6, 7, 8, 11], [2, 3, 4, 5, 9, 10]][rank]
        assert split_tokens(tokens, lengths=[3] * 4, order="balanced").tolist() == tokens.chunk(2)[rank].tolist()
        for order in ORDERS:
            whole = torch.arange(42.0).view(2, 7, 3).requires_grad_()
            again = gather_tokens(split_tokens(whole, order=order), order=order)
            assert torch.equal(again, whole)
            (again.square().sum() / 2).backward()
            dist.all_reduce(whole.grad)
            assert torch.equal(whole.grad / 2, whole)  # the mean over ranks is the true gradient

    run_ranks(run, 2)


def test_later_calls_reuse_the_plan_even_after_inference(monkeypatch):
    made, make_schedule = [], planner.make_schedule
    monkeypatch.setattr(planner, "make_schedule", lambda *args: made.append(1) or make_schedule(*args))
    case = Case(make_config("local", "rotate_half", trained_frequencies=True), RAGGED)

    def run():
        where = {"lengths": RAGGED, "order": "zigzag"}
        with torch.inference_mode():
            shards = [split_tokens(tensor, **where) for tensor in (case.q, case.k, case.v)]
            distributed_attention(*shards, case.config, **where, **case.trained)
        case.check(order="zigzag")
        return len(made)

    assert run_ranks(run, 2) == [1, 1]


def test_output_dtype_and_autocast():
    case = Case(make_config("causal", "rotate_half", dtype=torch.float32, output_dtype=torch.float64))
    expected = case.expected()
    with torch.autocast("cpu", dtype=torch.bfloat16):
        case.check(expected, tolerance=1e-6)


@pytest.mark.slow
def test_bfloat16_ring_has_at_most_twice_the_unsplit_error():
    case = Case(AttentionConfig(4, 64, kv_heads=2, dtype=torch.bfloat16), shape=(1, 1024))
    expected = case.expected()
    leaves = [tensor.clone().requires_grad_() for tensor in (case.q, case.k, case.v)]
    out = torch.nn.functional.scaled_dot_product_attention(
        *(leaf.transpose(1, 2) for leaf in leaves), is_causal=True, enable_gqa=True
    ).transpose(1, 2)
    out.backward(case.grad)
    results = zip(expected.items(), (out.detach(), *(leaf.grad for leaf in leaves)), strict=True)
    unsplit = {name: float((result - value).norm() / value.norm()) for (name, value), result in results}
    for errors in run_ranks(lambda: [case.errors(expected, strategy="ring", order=o) for o in ORDERS[:2]], 4)[0]:
        print({name: f"{errors[name]:.2e} / {unsplit[name]:.2e}" for name in errors})
        assert all(errors[name] <= 2 * unsplit[name] for name in unsplit)


@pytest.mark.parametrize("gap", [100, -100])
def test_a_score_gap_between_blocks(gap):
    config = make_config(dtype=torch.float32, scale=1.0)
    cases = [Case(config, shape=(1, 16)), Case(replace(config, dtype=torch.bfloat16), shape=(1, 16))]
    for case in cases:
        case.q[..., 0], case.k[..., 0] = 10, 0
        case.k[:, 8:, :, 0] = gap / 10

    def run():
        cases[0].check(strategy="ring", tolerance=1e-4)
        assert all(result.isfinite().all() for result in cases[1].actual(strategy="ring").values())

    run_ranks(run, 2)


def call(config=None, **changes):
    q, k = torch.ones(2, 4, 6, 8).double(), torch.ones(2, 4, 2, 8).double()
    return distributed_attention(**{"q": q, "k": k, "v": k, "config": config or make_config(), **changes})


def ragged(**changes):
    q, k = torch.ones(4, 6, 8).double(), torch.ones(4, 2, 8).double()
    return call(**{"q": q, "k": k, "v": k, **changes})


def test_bad_arguments_are_refused_on_every_rank():
    bad = {
        "Pass a spcore.AttentionConfig": lambda: call("causal"),
        r"`q` is \[2, 6, 4, 8\]": lambda: call(q=torch.ones(2, 6, 4, 8).double()),
        "`v` is NoneType": lambda: call(v=None),
        "`k` is torch.float32": lambda: call(k=torch.ones(2, 4, 2, 8)),
        "since `lengths` is given": lambda: call(lengths=[8]),
        "cu_seqlens.diff": lambda: ragged(lengths=[0, 3, 8]),
        "must be a list or 1-D tensor of integers": lambda: ragged(lengths=[4.0, 4.0]),
        "max_sequences is 2": lambda: ragged(config=make_config(max_sequences=2), lengths=[2, 2, 4]),
        r"hold \[4, 4\] tokens": lambda: ragged(lengths=[1] * 8, order="zigzag"),
        "Unknown order": lambda: call(order="striped"),
        "Unknown strategy": lambda: call(strategy="rings"),
        "nowhere": lambda: call(backend="nowhere"),
        "takes neither": lambda: call(make_config(top_k=2)),
        "needs the argument `sinks`": lambda: call(make_config(sinks=True)),
        "`mask` would have no effect": lambda: call(mask=torch.ones(8, dtype=torch.bool)),
        "Pass 6 floats": lambda: call(make_config(sinks=True), sinks=torch.ones(2)),
        "no gradient for `slopes`": lambda: call(make_config("causal", "alibi"), slopes=torch.ones(6).requires_grad_()),
        r"Pass bool \[8\]": lambda: call(make_config("symmetric"), mask=torch.ones(2, 4, dtype=torch.bool)),
        r"Pass \[8, 8\]": lambda: call(make_config("asymmetric"), mask=torch.ones(2, 3, 8, 8)),
        "no tokens": lambda: gather_tokens(torch.ones(2, 0)),
        "must be a tensor": lambda: split_tokens(torch.ones(8)),
    }

    def run():
        for message, attempt in bad.items():
            with pytest.raises(SpcoreError, match=message) as caught:
                attempt()
            assert not isinstance(caught.value, RankMismatchError)
        Case(make_config()).check()

    run_ranks(run, 2)


def test_ranks_that_differ_are_refused_on_every_rank():
    def run():
        rank = dist.get_rank()
        different = {
            "config.window": lambda: call(make_config("local", window=2 + rank)),
            "`lengths`": lambda: ragged(lengths=[3 + rank, 5 - rank]),
            "`order`": lambda: call(order=ORDERS[rank]),
            "the options": lambda: call(strategy=("ring", "ulysses")[rank]),
            "with gradient": lambda: call(q=torch.ones(2, 4, 6, 8).double().requires_grad_(rank == 1)),
            "sinks is": lambda: call(make_config(sinks=True), sinks=torch.ones(6) * rank),
            "mask is": lambda: call(make_config("symmetric"), mask=torch.arange(8) > rank),
            "`k` is torch.float32": lambda: call(k=torch.ones(2, 4, 2, 8, dtype=(torch.float64, torch.float32)[rank])),
            "the shard is": lambda: gather_tokens(torch.ones(2, 4, 3 + rank)),
        }
        for message, attempt in different.items():
            with pytest.raises(RankMismatchError, match=message):
                attempt()
        Case(make_config()).check()

    run_ranks(run, 2)
