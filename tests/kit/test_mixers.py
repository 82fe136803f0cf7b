"""The kit's building blocks against their definitions, on seeded layouts, documents and head counts."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import spcore
from spcore.attention.cache.decoding import Turn
from spcore.distributed import runs
from spcore.distributed.decoding_channel import DecodingChannel
from spcore.testing import run_ranks

RANKS, SEEDS = 3, range(25)


def scattered_layout(group, total, rng):
    """Short runs, assigned at random. Often a rank gets none."""
    takers = rng.sample(range(group.size), rng.randint(min(2, group.size), group.size))
    owners = np.repeat(rng.choices(takers, k=total), rng.randint(1, 4))[:total]
    return spcore.Layout(group, [runs.from_numbers(np.flatnonzero(owners == rank)) for rank in range(group.size)])


def shard_of(layout, lengths, *, past=0, cache=None, strategy="ulysses"):
    """What the building blocks read of a `Shard`."""
    forward = SimpleNamespace(documents=np.array(lengths) + past, past=past, memo={})
    tower_pass = SimpleNamespace(strategy=strategy, builds_cache=cache is not None)
    return SimpleNamespace(layout=layout, forward=forward, cache=cache, tower_pass=tower_pass)


class Mixer:
    """Two convolutions, of one shape and dilated, then linear attention with a decay and shared keys, in float64."""

    def __init__(self, rng):
        self.key_heads = rng.randint(1, 3)
        self.heads = self.key_heads * rng.randint(1, 3)
        self.dilation, size = rng.randint(1, 2), rng.randint(1, 4)
        self.halo = (size - 1) * self.dilation
        self.channels = 2 * self.heads
        self.filters = torch.randn(2, self.channels, 1, size, dtype=torch.float64, requires_grad=True)
        self.decay = torch.rand(self.heads, dtype=torch.float64, requires_grad=True)

    def convolve(self, number):
        options = {"dilation": self.dilation, "groups": self.channels}
        return lambda x: F.conv1d(F.pad(x, (self.halo, 0)), self.filters[number], **options)

    def scan(self, inputs, heads, state):
        values, keys, gates = inputs
        keys = keys.repeat_interleave(values.shape[2] // keys.shape[2], dim=2)
        state = torch.zeros_like(values[:, 0]) if state is None else state
        outs = []
        for step in range(values.shape[1]):
            state = state * self.decay[heads, None] + values[:, step] * keys[:, step]
            outs.append(state * gates[:, step, :, None])
        return torch.stack(outs, dim=1), state

    def summarize(self, inputs):
        _, from_zero = self.scan(inputs, slice(None), None)
        decay = self.decay[None, :, None] ** inputs[0].shape[1]
        return torch.cat([from_zero, decay], dim=2)

    def advance(self, summary, state):
        from_zero, decay = summary.split([2, 1], dim=2)
        return from_zero if state is None else state * decay + from_zero

    def inputs(self, first, second):
        values, keys = first.unflatten(1, (-1, 2)), second.unflatten(1, (-1, 2))
        return [values, keys[:, : self.key_heads], keys[..., 0] > 0]

    def on_document(self, x):
        inputs = self.inputs(*(self.convolve(number)(x.T[None])[0].T for number in range(2)))
        return self.scan([tensor[None] for tensor in inputs], slice(None), None)[0][0]

    def on_shard(self, shard, x):
        convolved = [spcore.causal_convolution(shard, self.convolve(number), x, halo=self.halo) for number in range(2)]
        handover = spcore.Handover(self.summarize, self.advance)
        return spcore.recurrent_scan(shard, self.scan, self.inputs(*convolved), handover=handover)


def seeded(seed):
    torch.manual_seed(seed)
    return random.Random(seed)


def check_packed_documents(seed, group, strategy="ulysses"):
    rng = seeded(seed)
    mixer, lengths = Mixer(rng), [rng.randint(1, 10) for _ in range(rng.randint(1, 5))]
    x = torch.randn(sum(lengths), mixer.channels, dtype=torch.float64, requires_grad=True)
    expected = torch.cat([mixer.on_document(document) for document in x.split(lengths)])
    layout = scattered_layout(group, len(x), rng)
    actual = layout.gather(mixer.on_shard(shard_of(layout, lengths, strategy=strategy), layout.split(x)))
    torch.testing.assert_close(actual, expected, msg=lambda text: f"seed {seed}: {text}")

    leaves, grad = (x, mixer.filters, mixer.decay), torch.randn_like(expected)
    gradients = [layout.sum(mine) / layout.size for mine in torch.autograd.grad(actual, leaves, grad)]
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, leaves, grad), msg=lambda t: f"{seed}: {t}")


def turns(group, batch_size, rng):
    """Calls that extend one cache, some split and some run whole by every rank: each one's `Turn` and `LayerCache`."""
    past, stores, state, channel = 0, {}, {}, DecodingChannel(group)
    for _ in range(3):
        count = rng.randint(1, 6)
        layout = scattered_layout(rng.choice([group, group, spcore.Group(None)]), batch_size * count, rng)
        turn = Turn(group, channel, layout, batch_size, past, count)
        yield turn, spcore.LayerCache(turn, stores, state)
        past += count


@torch.no_grad()
def check_cached_calls(seed, group, strategy="ulysses"):
    rng = seeded(seed)
    mixer = Mixer(rng)
    x = torch.randn(rng.randint(1, 3), 18, mixer.channels, dtype=torch.float64)
    expected = torch.stack([mixer.on_document(row) for row in x])
    for turn, cache in turns(group, len(x), rng):
        new, layout = slice(turn.past, turn.length), turn.layout
        shard = shard_of(layout, [turn.count] * len(x), past=turn.past, cache=cache, strategy=strategy)
        actual = layout.gather(mixer.on_shard(shard, layout.split(x[:, new].flatten(0, 1))))
        torch.testing.assert_close(actual, expected[:, new].flatten(0, 1), msg=lambda text: f"seed {seed}: {text}")


@torch.no_grad()
def check_attention_to_a_cache(seed, group):
    rng = seeded(seed)
    q, k = torch.randn(2, rng.randint(1, 3), 18, 2, 4, dtype=torch.float64)
    expected = F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, k)), is_causal=True, scale=1.0)
    for turn, cache in turns(group, len(q), rng):
        new, layout = slice(turn.past, turn.length), turn.layout
        keys, numbers = cache.append("keys", layout.split(k[:, new].flatten(0, 1)))
        assert (cache.rank, cache.ranks) == (group.rank, group.size)  # whatever the layout's are
        assert cache.append("other keys", layout.split(k[:, new].flatten(0, 1)))[1] is numbers

        def attend(tokens, queries, keys=keys, numbers=numbers, length=turn.length):
            tokens = torch.from_numpy(tokens)[:, None, None]
            visible = (numbers // length == tokens // length) & (numbers <= tokens)
            scores = torch.einsum("nhd,mhd->nhm", queries, keys).masked_fill(~visible, -torch.inf)
            return torch.einsum("nhm,mhd->nhd", scores.softmax(-1).nan_to_num(), keys), scores.logsumexp(-1)

        local = cache.attend(attend, layout.split(q[:, new].flatten(0, 1)), chunk=rng.randint(1, 12))
        wanted = expected.transpose(1, 2)[:, new].flatten(0, 1)
        torch.testing.assert_close(layout.gather(local), wanted, msg=lambda text: f"seed {seed}: {text}")


@pytest.mark.parametrize("check", [check_packed_documents, check_cached_calls, check_attention_to_a_cache])
def test_equal_to_the_definition(check):
    def on_rank():
        group = spcore.Group(dist.group.WORLD)
        for seed in SEEDS:
            check(seed, group)

    run_ranks(on_rank, RANKS)


@pytest.mark.parametrize("check", [check_packed_documents, check_cached_calls])
def test_states_that_are_handed_over_equal_the_definition(check):
    def on_rank():
        group = spcore.Group(dist.group.WORLD)
        for seed in SEEDS:
            check(seed, group, strategy="ring")

    run_ranks(on_rank, RANKS)


@pytest.mark.parametrize("function", ["summarize", "advance"])
def test_a_wrong_result_of_a_handover_is_refused_on_every_rank(function):
    def on_rank():
        mixer = Mixer(seeded(0))
        setattr(mixer, function, lambda *args: torch.zeros(7))
        layout = spcore.Layout.contiguous(spcore.Group(dist.group.WORLD), 5)
        x = torch.randn(layout.rows, mixer.channels, dtype=torch.float64)
        with pytest.raises(spcore.SpcoreError, match=f"`{function}` returned"):
            mixer.on_shard(shard_of(layout, [5], strategy="ring"), x)

    run_ranks(on_rank, 2)


@pytest.fixture
def shard():
    return shard_of(spcore.Layout.contiguous(spcore.Group(None), 5), [3, 2])


def test_a_packed_kernel_gets_the_offsets_and_may_decline(shard):
    def scan(inputs, heads, state):
        return inputs[0].cumsum(1), None

    def answer(inputs, heads, offsets, offsets_cpu):
        assert offsets.tolist() == offsets_cpu.tolist() == [0, 3, 5] and heads == slice(0, 1)
        return -inputs[0]

    ones = [torch.ones(5, 1)]
    assert spcore.recurrent_scan(shard, scan, ones, scan_packed=answer).flatten().tolist() == [-1] * 5
    assert spcore.recurrent_scan(shard, scan, ones, scan_packed=lambda *_: None).flatten().tolist() == [1, 2, 3, 1, 2]


def test_misuse_is_refused(shard):
    with pytest.raises(spcore.SpcoreError, match=r"as \[n, channels\]"):
        spcore.causal_convolution(shard, torch.relu, torch.ones(1, 5, 2), halo=1)
    with pytest.raises(spcore.SpcoreError, match="halo=-1"):
        spcore.causal_convolution(shard, torch.relu, torch.ones(5, 2), halo=-1)
    with pytest.raises(spcore.SpcoreError, match="zeros on the left"):
        spcore.causal_convolution(shard, torch.nn.Conv1d(2, 2, 3), torch.ones(5, 2), halo=2)
    with pytest.raises(spcore.SpcoreError, match="Return one tensor"):
        spcore.causal_convolution(shard, lambda x: (x, None), torch.ones(5, 2), halo=1)
    for inputs in ([], [torch.ones(1, 5, 2)], [torch.ones(5, 3), torch.ones(5, 2)]):
        with pytest.raises(spcore.SpcoreError, match="head counts that divide"):
            spcore.recurrent_scan(shard, None, inputs)

    cache = SimpleNamespace(state={})
    with pytest.raises(spcore.SpcoreError, match="no final state"):
        prompt = shard_of(shard.layout, [5], cache=cache)
        spcore.recurrent_scan(prompt, lambda inputs, heads, state: (inputs[0], None), [torch.ones(5, 1)])
    with pytest.raises(spcore.SpcoreError, match="did not run on the cached tokens"):
        continued = shard_of(shard.layout, [5], past=4, cache=cache)
        spcore.causal_convolution(continued, torch.relu, torch.ones(5, 2), halo=1)


def test_a_visit_that_would_drop_a_prompts_gradients_is_refused():
    _, cache = next(turns(spcore.Group(None), 1, seeded(0)))
    with pytest.raises(spcore.SpcoreError, match="gradients are on"):
        cache.attend(None, torch.ones(3, 2, 4))


# What a faulty `scan` makes of its output `[batch, length, h, 2]` and its state `[batch, h, 2]`, and the refusal.
WRONG_RESULTS = [
    (lambda out, state: out, r"Return a pair"),
    (lambda out, state: (out, (state, state)), r"as its state. Return one tensor \[batch, heads"),
    (lambda out, state: (out, state.mT), r"as its state. Return one tensor \[batch, heads"),
    (lambda out, state: (out.transpose(1, 2), state), r"as its output. Return one tensor \[batch, length, heads"),
    (lambda out, state: (out, None), r"no final state"),
]


@pytest.mark.timeout(60)
def test_a_wrong_result_of_a_scan_is_refused_on_every_rank():
    def scan_with(change, layout, head_count):
        def scan(inputs, heads, state):
            out = inputs[0].cumsum(1)
            return change(out, out[:, -1])

        shard = shard_of(layout, [6], cache=SimpleNamespace(state={}))
        return spcore.recurrent_scan(shard, scan, [torch.ones(layout.rows, head_count, 2)])

    def on_rank():
        layout = spcore.Layout.contiguous(spcore.Group(dist.group.WORLD), 6)
        for head_count in (2, 3, 5):  # a rank has none; all have one; two have as many as a head has channels
            for change, refusal in WRONG_RESULTS:
                with pytest.raises(spcore.SpcoreError, match=refusal):
                    scan_with(change, layout, head_count)
        with pytest.raises(spcore.SpcoreError, match="may depend on how many"):
            scan_with(lambda out, state: (out, state @ state.mT), layout, 5)
        with pytest.raises(spcore.SpcoreError, match=r"`scan_packed` returned .* as its output"):
            inputs = [torch.ones(layout.rows, 2)]
            options = {"scan_packed": lambda inputs, *_: inputs[0][0]}  # the rank without heads never calls it
            spcore.recurrent_scan(shard_of(layout, [4, 2]), lambda inputs, *_: (inputs[0], None), inputs, **options)
        return layout.gather(scan_with(lambda out, state: (out, state), layout, 5))[:, 0, 0].tolist()

    assert run_ranks(on_rank, RANKS, timeout=30) == [[1, 2, 3, 4, 5, 6]] * RANKS
