"""What is checked while a model runs (the ranks' weights, buffers and draws), and what is said of unsplit work."""

import copy
import os
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import spcore
from spcore import PluginError, RankMismatchError
from spcore.distributed.agreement import checksum, joint_checksum
from spcore.testing import assert_same_step, example_model, run_ranks, run_step


def labelled(ids):
    return {"input_ids": ids, "labels": ids}


def calls_until_refused(model, batch, match):
    for count in range(1, 21):
        try:
            model(**batch)
        except RankMismatchError as error:
            assert match in str(error)
            return count
    pytest.fail("The drift was not found.")


def test_a_load_is_checked_at_the_next_call(tokens):
    def main():
        stock, batch = example_model("llama"), labelled(tokens())
        model = copy.deepcopy(spcore.parallelize(copy.deepcopy(stock)))
        model(**batch)
        weights = copy.deepcopy(stock.state_dict())
        weights["lm_head.weight"][-1, -1] += 1e-3
        if dist.get_rank() == 0:
            model.load_state_dict(weights)
        assert [calls_until_refused(model, batch, "lm_head.weight") for _ in range(2)] == [1, 1]
        model.load_state_dict(stock.state_dict())
        assert_same_step(run_step(model, batch), run_step(stock, batch))
        if dist.get_rank() == 1:
            model.model.layers[1].load_state_dict(example_model("llama", seed=1).model.layers[1].state_dict())
        assert calls_until_refused(model, batch, "model.layers.1") == 1

    run_ranks(main, 3)


@pytest.mark.slow
@pytest.mark.parametrize("sharded", [False, True])
def test_one_changed_value_is_found_within_20_calls(tokens, sharded):
    def main():
        mesh = init_device_mesh("cpu", (2 if sharded else 1, 2), mesh_dim_names=("data", "sequence"))
        model = spcore.parallelize(example_model("llama", vocab_size=256), mesh["sequence"])
        if sharded:
            fully_shard(model, mesh=mesh["data"], reshard_after_forward=True)
        model(**labelled(tokens()))
        weight = model.lm_head.weight.data
        (weight.to_local() if sharded else weight)[-1, -1] += 1e-3 * mesh["sequence"].get_local_rank()
        with torch.no_grad():
            assert calls_until_refused(model, labelled(tokens()), "lm_head.weight has come to differ") > 1

    run_ranks(main, 4 if sharded else 2)


def test_a_routers_bias_that_is_updated_from_a_shard(tokens):
    def main():
        model = spcore.parallelize(example_model("deepseek_v3"))
        gate = next(module for module in model.modules() if hasattr(module, "e_score_correction_bias"))
        seen = []
        gate.register_forward_hook(lambda module, args, output: seen.append(args[0].detach().mean()))
        model(**labelled(tokens()))
        gate.e_score_correction_bias += seen[-1]
        assert calls_until_refused(model, labelled(tokens()), "e_score_correction_bias") <= 2

    run_ranks(main, 2)


def test_what_is_no_drift(tokens):
    def main():
        rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
        stock = example_model("llama", rope_parameters=rope, max_position_embeddings=20)
        stock.register_buffer("statistic", torch.ones(3))
        model, batch = spcore.parallelize(copy.deepcopy(stock)), labelled(tokens())
        if dist.get_rank() == 0:
            model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
        model(**batch)
        model.statistic *= 1 + 2e-7 * dist.get_rank()
        for _ in range(3):
            if dist.get_rank() == 0:
                with spcore.unsplit(model):
                    model(tokens(1, 40))  # rescales the frequencies, until the next short call
            assert_same_step(run_step(model, batch), run_step(stock, batch))

    run_ranks(main, 2)


def test_the_check_of_weights_has_a_switch_of_its_own(tokens):
    def main():
        rank = dist.get_rank()
        model = spcore.parallelize(example_model("llama", seed=rank), check_weights="deferred")
        assert calls_until_refused(model, labelled(tokens()), "same seed") == 1
        model = spcore.parallelize(example_model("llama", seed=rank), check_weights=False)
        model(tokens())
        with pytest.raises(RankMismatchError, match=r"input_ids.*SequenceParallelMixin.*make_loader.*unsplit"):
            model(tokens().roll(rank))
        with pytest.raises(RankMismatchError, match=r"training=.*same mode.*unsplit"):
            model.train(bool(rank))(tokens())

    run_ranks(main, 2)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float64])
def test_checksums_see_any_change(dtype):
    generator = torch.Generator().manual_seed(0)
    tensor = (torch.rand(300_001, generator=generator) * 200).to(dtype)[1:]  # not aligned
    sums = {checksum(tensor), checksum(-tensor), checksum(tensor.roll(8 * 4093)), checksum(tensor.flip(0))}
    for index in [0, -1, *torch.randint(len(tensor), (40,), generator=generator).tolist()]:
        changed = tensor.clone()
        changed[index] += 2
        sums.add(checksum(changed))
        assert joint_checksum(changed.split(70_000)) != joint_checksum(tensor.split(70_000))
    assert len(sums) == 46 and checksum(tensor.clone()) in sums


def seed_host(seed):
    random.seed(seed)
    np.random.seed(seed)


def musicgen():
    sizes = {"vocab_size": 32, "hidden_size": 16, "ffn_dim": 16, "num_attention_heads": 2, "num_hidden_layers": 6}
    config = transformers.MusicgenDecoderConfig(
        **sizes, num_codebooks=2, layerdrop=0.5, dropout=0.0, pad_token_id=0, bos_token_id=1
    )
    return transformers.MusicgenForCausalLM(config), {"input_ids": torch.randint(2, 32, (2, 21))}


def wav2vec2():
    off = dict.fromkeys(["hidden_dropout", "attention_dropout", "activation_dropout", "layerdrop"], 0.0)
    convolutions = {"conv_dim": (8,), "conv_stride": (4,), "conv_kernel": (4,), "num_conv_pos_embedding_groups": 2}
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = transformers.Wav2Vec2Config(**off, **convolutions, **sizes, mask_time_prob=0.4, mask_time_length=2)
    return transformers.Wav2Vec2Model(config), {"input_values": torch.randn(2, 120)}


@pytest.mark.parametrize("make", [musicgen, wav2vec2])
def test_pythons_and_numpys_draws_are_the_first_ranks(make):
    torch.manual_seed(0)
    stock, batch = make()
    seed_host(0)
    expected = [run_step(stock.train(), batch) for _ in range(2)]
    first_ranks_next = random.random(), np.random.rand()

    def main():
        model, rank = spcore.parallelize(stock), dist.get_rank()
        seed_host(rank)
        own_next = random.random(), np.random.rand()
        seed_host(rank)
        for step in expected:
            assert_same_step(run_step(model, batch), step)
        assert (random.random(), np.random.rand()) == (own_next if rank else first_ranks_next)

    run_ranks(main, 3, timeout=60)


def test_a_probe_takes_no_draw_from_the_callers_stream(tokens):
    class Drawing(torch.nn.Module):
        def forward(self, hidden):
            draws.append((random.random(), np.random.rand()))
            return hidden

    draws, model = [], example_model("llama")
    model.model.layers[0].mlp = Drawing()
    seed_host(0)
    model(tokens())
    seed_host(0)
    spcore.parallelize(model)(tokens())
    assert len(draws) > 2 and draws[-1] == draws[0]


def assert_said_once(model, caplog, words):
    records = [record for record in caplog.records if "runs_whole" in record.message and words in record.message]
    assert len(records) == 1 and records[0].levelname == "WARNING"
    assert any(line.startswith("Whole on") and words in line for line in repr(spcore.explain(model)).splitlines())


def test_parallelize_before_the_process_group_says_so(caplog, monkeypatch):
    monkeypatch.setitem(os.environ, "WORLD_SIZE", "4")
    assert_said_once(spcore.parallelize(example_model("llama")), caplog, "no process group")


def test_a_cache_or_a_loss_that_runs_whole_says_so(tokens, caplog):
    class Fused(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels):
            hidden = self.model(input_ids).last_hidden_state
            return torch.nn.functional.cross_entropy(hidden[0] @ self.lm_head.weight.T, labels[0])

    def main():
        model = spcore.parallelize(example_model("llama").eval())
        model(**labelled(tokens())), model.generate(tokens(), max_new_tokens=3)
        assert not spcore.explain(model).whole and not caplog.records
        model.generate(tokens(), max_new_tokens=3, cache_implementation="static")
        assert_said_once(model, caplog, "StaticCache")
        model.__class__ = Fused
        spcore.parallelize(spcore.restore(model))
        for _ in range(2):
            model(**labelled(tokens()))
        assert_said_once(model, caplog, "without calling the head")

    run_ranks(main, 2)


def test_a_model_that_no_tower_covers_says_so_when_it_runs(tokens, caplog):
    class Ears(transformers.PreTrainedModel):
        def forward(self, hidden):
            return hidden.cumsum(1)

    class Listening(transformers.LlamaForCausalLM):
        def forward(self, ids, listens):
            embeds = self.model.embed_tokens(ids)
            return super().forward(inputs_embeds=self.audio_tower(embeds) if listens else embeds)

    def main():
        model = example_model("llama")
        model.__class__, model.audio_tower = Listening, Ears(transformers.PreTrainedConfig())
        spcore.parallelize(model)(tokens(), False)
        assert not spcore.explain(model).whole
        model(tokens(), True), model(tokens(), True)
        assert_said_once(model, caplog, "`audio_tower` (Ears)")

    run_ranks(main, 2)


def test_a_tower_of_an_unknown_kind_is_refused():
    class Plugin:
        @spcore.hookimpl
        def spcore_detect(self, model):
            return [spcore.Tower(module=model.model, kind="smell")]

    def main():
        spcore.register_plugin(Plugin(), name="nose")
        with pytest.raises(PluginError, match=r"nose.*'smell'.*\"vision\""):
            spcore.parallelize(example_model("llama"))

    run_ranks(main, 1)
