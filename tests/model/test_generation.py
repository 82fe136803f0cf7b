"""`generate` and cached calls on a split cache. Each family's own tests compare its per-step logits."""

import copy
import itertools
import pickle
import threading
import time
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
import transformers

import spcore
from spcore.attention.cache.decoding import Turn
from spcore.compat import transformers as compat
from spcore.distributed.group import Group
from spcore.distributed.unix_sockets import UnixSockets
from spcore.model.generation.split_cache import SplitCache
from spcore.model.patching.arguments import parameter_names
from spcore.testing import assert_same_step, check_generation, example_model, run_ranks, run_step
from spcore.testing.comparison import relative_error
from spcore.testing.families import enable_checkpointing

CACHE = next(name for name in compat.CACHE_ARGUMENTS if name in parameter_names(transformers.LlamaModel))
LENGTH = {"min_new_tokens": 12, "max_new_tokens": 12}


def pair(model_type="qwen2", **config):
    stock = example_model(model_type, **config).eval()
    return stock, spcore.parallelize(copy.deepcopy(stock))


@pytest.fixture(autouse=True)
def imported():
    example_model("qwen2")


@pytest.mark.parametrize(("ranks", "strategy"), [(1, "auto"), (2, "ulysses"), (4, "hybrid")])
def test_every_strategy(ranks, strategy):
    check_generation("qwen2", ranks=ranks, strategy=strategy)


def test_a_model_that_views_its_attention_output_takes_a_long_second_turn(tokens):
    config = transformers.JetMoeConfig(
        vocab_size=128, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_key_value_heads=2, kv_channels=8
    )
    stock, ids = transformers.JetMoeForCausalLM(config).eval(), tokens(1, 32)

    @torch.no_grad()
    def main():
        model = spcore.parallelize(copy.deepcopy(stock))
        cache = model(ids[:, :12], use_cache=True)[CACHE]
        assert relative_error(model(ids[:, 12:], **{CACHE: cache}).logits, stock(ids).logits[:, 12:]) < 1e-4

    run_ranks(main, 2)


def test_ranks_on_different_hosts(monkeypatch):
    monkeypatch.setattr(UnixSockets, "connect", lambda *args: None)
    check_generation("qwen2", ranks=2)


@pytest.mark.slow
def test_turns_of_any_length_and_holes_in_the_mask(tokens, monkeypatch):
    monkeypatch.setattr("spcore.attention.cache.decoding._QUERIES_AT_ONCE", 12)

    @torch.no_grad()
    def main():
        stock, model = pair()
        ids, mask = tokens(2, 70), (tokens(2, 70) % 5 > 0).long()
        for given in (torch.ones_like(mask), mask):
            expected, cache, done = stock(ids, given, use_cache=False).logits, None, 0
            for count in (1, 1, 3, 31, 1, 8, 9, 16):
                stop = done + count
                output = model(ids[:, done:stop], given[:, :stop], use_cache=True, **{CACHE: cache})
                assert relative_error(output.logits, expected[:, done:stop]) < 1e-5
                cache, done = output[CACHE], stop

    run_ranks(main, 3)


def test_a_rank_holds_its_share_of_the_cache_and_a_step_is_one_collective_a_layer(tokens):
    def main():
        _, model = pair(num_key_value_heads=1)
        output = model.generate(tokens(1, 300), **LENGTH, return_dict_in_generate=True)
        window, full = output[CACHE].layers
        calls, gather, stack = [], Group.all_gather, UnixSockets.all_gather
        Group.all_gather = lambda *args: calls.append(args[1].numel()) or gather(*args)
        UnixSockets.all_gather = lambda *args: calls.append(args[1].numel()) or stack(*args)
        sent = spcore.explain(model).sent_bytes
        with torch.no_grad():
            model(output.sequences[:, -1:], **{CACHE: output[CACHE]})
        assert calls == [12, 6 * 9, 6 * 9]  # the fingerprint, then each layer's output and lse
        assert spcore.explain(model).sent_bytes == sent
        return [(layer.keys.shape[2], layer.keys.untyped_storage().nbytes() // (8 * 4)) for layer in (window, full)]

    window, full = zip(*run_ranks(main, 3), strict=True)
    assert sorted(entries for entries, _ in window) == [1, 2, 2] and max(room for _, room in window) <= 2 + 16
    assert [entries for entries, _ in full] == [104] * 3 and max(room for _, room in full) <= 104 + 16


def test_sampling_follows_the_first_rank_whatever_the_seeds(tokens):
    def sample(model, seed):
        torch.manual_seed(seed)
        return [model.generate(tokens(2), do_sample=True, num_return_sequences=2, **LENGTH).tolist() for _ in range(2)]

    expected = sample(example_model("qwen2").eval(), 0)
    assert expected[0] != expected[1]
    assert run_ranks(lambda: sample(pair()[1], dist.get_rank()), 2) == [expected, expected]


class Streamer(list):
    put = list.append

    def end(self):
        self.append(None)


def test_one_ranks_stopping_criterion_and_streamer(tokens):
    def main():
        stock, model = pair()
        streamer = Streamer() if dist.get_rank() == 0 else None
        stop = [lambda ids, scores, **_: torch.tensor([ids.shape[1] == 20 and dist.get_rank() == 1])]
        output = model.generate(tokens(), **LENGTH, streamer=streamer, stopping_criteria=stop)
        assert torch.equal(output, stock.generate(tokens(), **LENGTH)[:, :20])
        assert streamer is None or torch.cat(streamer[1:-1]).tolist() == output[0, 16:].tolist()

    run_ranks(main, 2)


def test_what_one_rank_alone_would_reject_fails_on_all(tokens):
    def main():
        (stock, model), first = pair(), dist.get_rank() == 0
        with pytest.raises(ValueError, match="beam search"):
            model.generate(tokens(), **LENGTH, num_beams=2, streamer=Streamer() if first else None)
        with pytest.raises(ValueError if first else spcore.SpcoreError, match="batch size 1" if first else "rank 0"):
            model.generate(tokens(2), **LENGTH, streamer=transformers.TextStreamer(None) if first else None)
        with pytest.raises(spcore.RankMismatchError, match="tokenizer"):
            model.generate(tokens(), **LENGTH, stop_strings="a", tokenizer=object() if first else None)
        assert torch.equal(model.generate(tokens(), **LENGTH), stock.generate(tokens(), **LENGTH))

    run_ranks(main, 2, timeout=60)


def test_generation_works_again_after_a_refusal(tokens, monkeypatch):
    def main():
        (stock, model), late = pair(), dist.get_rank() == 1
        with monkeypatch.context() as patch, pytest.raises(spcore.SpcoreError, match="declines"):
            patch.setattr(
                "spcore.model.discovery.backends.select_kernel", Mock(side_effect=spcore.SpcoreError("declines"))
            )
            with model.model.embed_tokens.register_forward_hook(lambda *_: time.sleep(0.5 * late)):
                model.generate(tokens(1, 64), **LENGTH)
        with torch.no_grad():
            cache = model(tokens()[:, :-1], use_cache=True)[CACHE]
            step = model(tokens()[:, -1:], **{CACHE: cache}).logits
            assert relative_error(step, stock(tokens()).logits[:, -1:]) < 1e-5
        assert torch.equal(model.generate(tokens(), **LENGTH), stock.generate(tokens(), **LENGTH))

    run_ranks(main, 2, timeout=60)


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 2])
def test_one_ranks_interrupt_anywhere_in_a_step_ends_generate_on_all_and_the_next_one_works(
    victim, tokens, monkeypatch
):
    def interrupting(function, after):
        calls = itertools.count()

        def interrupted(*args):
            if next(calls) == after:
                raise KeyboardInterrupt
            return function(*args)

        return interrupted

    def main():
        (stock, model), chosen = pair(), dist.get_rank() == victim
        expected, twin = stock.generate(tokens(), **LENGTH), copy.deepcopy(model)
        model.generate(tokens(), **LENGTH)
        places = [
            (UnixSockets, "_read", after) for after in range(2, 14)
        ]  # from the end of the prompt through a whole step
        for owner, name, after in [*places, (Turn, "attend", 5)]:
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt if chosen else spcore.SpcoreError):
                if chosen:
                    patch.setattr(owner, name, interrupting(getattr(owner, name), after))
                model.generate(tokens(), **LENGTH)
            assert torch.equal((twin if after % 2 else model).generate(tokens(), **LENGTH), expected)

    run_ranks(main, 3, timeout=60)


def test_threads_take_turns(tokens):
    def main():
        (stock, model), results = pair(), {}

        def run(length):
            results[length] = model.generate(tokens(1, length), **LENGTH) if length == 9 else model(tokens(1, length))

        others = [threading.Thread(target=run, args=(length,)) for length in (9, 11)]

        def start_another(*_):
            if threading.current_thread() is caller and not thread.ident:
                thread.start()
                thread.join(0.3)
            elif threading.current_thread() is not caller:
                time.sleep(0.02)

        caller = threading.current_thread()
        for thread in others:
            with model.model.embed_tokens.register_forward_hook(start_another):
                run(16)
                thread.join()
            assert relative_error(results[16].logits, stock(tokens()).logits) < 1e-5
        assert torch.equal(results[9], stock.generate(tokens(1, 9), **LENGTH))
        assert relative_error(results[11].logits, stock(tokens(1, 11)).logits) < 1e-5
        assert vars(spcore.restore(model).model).keys() == vars(stock.model).keys()

    run_ranks(main, 2, timeout=60)


def test_embeddings_as_the_prompt_and_hidden_states_on_subgroups(tokens):
    def main():
        groups = [dist.new_group(ranks) for ranks in ([0, 2], [1])]
        stock, side = example_model("qwen2").eval(), dist.get_rank() % 2
        model = spcore.parallelize(copy.deepcopy(stock), groups[side])
        prompt = stock.get_input_embeddings()(tokens(2, 20 + side)).detach()
        settings = dict(LENGTH, inputs_embeds=prompt, output_hidden_states=True, return_dict_in_generate=True)
        actual, expected = model.generate(**settings), stock.generate(**settings)
        assert torch.equal(actual.sequences, expected.sequences) and isinstance(actual[CACHE], SplitCache)
        for mine, reference in zip(actual.hidden_states, expected.hidden_states, strict=True):
            assert relative_error(torch.stack(mine), torch.stack(reference)) < 1e-5

    run_ranks(main, 3, timeout=60)


@pytest.mark.slow
def test_other_modes_and_caches_give_stock_tokens(tokens):
    def main():
        stock, model = pair("llama")
        for settings in (
            lambda: {"use_cache": False},
            lambda: {"cache_implementation": "static"},
            lambda: {CACHE: transformers.DynamicCache()},
            lambda: {"prompt_lookup_num_tokens": 3},
            lambda: {"assistant_model": example_model("llama", seed=1).eval()},
            lambda: {"num_beams": 3, "num_return_sequences": 2},
            lambda: {"prefill_chunk_size": 10},
        ):
            expected = stock.generate(tokens(1, 25), **LENGTH, **settings())
            assert torch.equal(model.generate(tokens(1, 25), **LENGTH, **settings()), expected), settings()

    run_ranks(main, 2)


def test_training_around_generation_and_generating_alone(tokens):
    def main():
        (stock, model), batch = pair(), {"input_ids": tokens(), "labels": tokens()}
        expected, text = run_step(stock.train(), batch), stock.eval().generate(tokens(), **LENGTH)
        enable_checkpointing(model)
        for _ in range(2):
            assert_same_step(run_step(model.train(), batch), expected)
            assert torch.equal(model.eval().generate(tokens(), **LENGTH), text)
            if dist.get_rank() == 1:
                with spcore.unsplit(model):
                    assert torch.equal(model.generate(tokens(), **LENGTH), text)
        assert_same_step(run_step(model.train(), {**batch, "use_cache": True}), expected)

    run_ranks(main, 2)


def test_a_cache_can_be_copied_and_cropped(tokens):
    @torch.no_grad()
    def main():
        stock, model = pair("llama")
        ids = tokens(1, 30)
        with torch.inference_mode():
            cache = model(ids[:, :20], use_cache=True)[CACHE]
        assert isinstance(cache, SplitCache)
        copied = copy.deepcopy(cache)
        copied.crop(-5)
        for reused, start in ((copied, 15), (cache, 20)):
            assert relative_error(model(ids[:, start:], **{CACHE: reused}).logits, stock(ids).logits[:, start:]) < 1e-5

    run_ranks(main, 2)


@torch.no_grad()
def test_a_refused_crop_leaves_the_cache_as_it_was(tokens):
    stock, model = pair(layer_types=["full_attention", "sliding_attention"])
    ids = tokens(1, 17)
    cache = model(ids[:, :16], use_cache=True)[CACHE]
    with pytest.raises(spcore.SpcoreError, match="rolled back"):
        cache.crop(-3)
    assert relative_error(model(ids[:, 16:], **{CACHE: cache}).logits, stock(ids).logits[:, 16:]) < 1e-5


def test_ranks_stay_in_step_when_the_dtype_changes_and_under_dropout(tokens):
    @torch.no_grad()
    def main():
        model = spcore.parallelize(example_model("gpt_neox", hidden_dropout=0.3))
        with torch.autocast("cpu", torch.bfloat16):
            cache = model(tokens(1, 140), use_cache=True)[CACHE]
        return torch.cat([model(tokens(1, 1), **{CACHE: cache}).logits for _ in range(5)])

    first, second = run_ranks(main, 2)
    assert torch.equal(first, second) and first.isfinite().all()


def test_misuse_is_refused(tokens):
    def main():
        stock, model = pair()
        cache = model(tokens(), use_cache=True)[CACHE]
        with pytest.raises(spcore.RankMismatchError, match="max_new_tokens"):
            model.generate(tokens(), max_new_tokens=3 + dist.get_rank())
        with pytest.raises(spcore.SpcoreError, match="one rank's share"):
            stock(tokens(1, 1), **{CACHE: cache})
        with pytest.raises(spcore.SpcoreError, match="1 rows and the batch 2"):
            model(tokens(2, 1), **{CACHE: cache})
        with pytest.raises(spcore.SpcoreError, match="cannot be cached"):
            model(tokens(), use_cache=True, cu_seq_lens_q=torch.tensor([0, 5, 16]))
        with pytest.raises(spcore.SpcoreError, match="No gradient flows"):
            model(tokens(), labels=tokens(), **{CACHE: cache}).loss.backward()
        assert torch.equal(model.generate(tokens(), **LENGTH), stock.generate(tokens(), **LENGTH))

    run_ranks(main, 2)


def test_ranks_that_draw_differently_while_generating_are_told(tokens):
    def main():
        stock, model = pair()
        prompt = tokens(1, 20)

        def draws_on_one_rank(input_ids, scores):
            torch.rand(dist.get_rank())
            return scores

        for beams, found_in in ((1, "different results"), (3, "different batches")):
            with pytest.raises(spcore.RankMismatchError, match=found_in):
                settings = {"do_sample": True, "top_k": 0, "num_beams": beams}
                model.generate(prompt, **LENGTH, **settings, logits_processor=[draws_on_one_rank])
        assert torch.equal(model.generate(prompt, **LENGTH), stock.generate(prompt, **LENGTH))

    run_ranks(main, 2)


def test_a_pickled_cache_goes_on(tokens):
    stock, model = pair()
    text = tokens(1, 101)
    with torch.no_grad():
        cache = pickle.loads(pickle.dumps(model(text[:, :100], use_cache=True)[CACHE]))
        assert relative_error(model(text[:, 100:], **{CACHE: cache}).logits, stock(text).logits[:, 100:]) < 1e-5


def test_an_empty_cache_can_be_reordered():
    """Beam search does so with the cache of a model that takes none."""
    cache = SplitCache(transformers.LlamaConfig(num_hidden_layers=1), layers=1, rank=0, ranks=2)
    cache.reorder_cache(torch.tensor([1, 0]))
    assert cache.rows == cache.get_seq_length() == 0
