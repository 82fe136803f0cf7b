"""A tower whose tokens cannot be split is split by sample if its samples are independent, and otherwise runs whole."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from sweep.batches import inputs_for
from sweep.steps import training_step
from sweep.tiny import tiny_model
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import spcore
from spcore.model.split.tower_pass import TowerPass
from spcore.testing import (
    assert_same_step,
    check_family,
    enlarge_weights,
    example_model,
    run_ranks,
    run_step,
    shrink_config,
)

LENGTH = 12


def tiny(model_type, model_class="AutoModelForImageTextToText", **settings):
    torch.manual_seed(0)
    config = shrink_config(transformers.AutoConfig.for_model(model_type, **settings))
    model = getattr(transformers, model_class).from_config(config)
    enlarge_weights(model)
    return model.train()


def split_of(model, name):
    return next(split for split in spcore.explain(model).splits if split.name == name)


# A convolutional encoder, with a `step` between its layers that each test chooses.


class Encoder(transformers.PreTrainedModel):
    config_class = transformers.PreTrainedConfig

    def __init__(self, step):
        super().__init__(transformers.PreTrainedConfig())
        self.first, self.second = nn.Conv1d(3, 8, 3, padding=1), nn.Conv1d(8, 8, 3, padding=1)
        self.norm = nn.BatchNorm1d(8) if step is None else None
        self.step = step

    def forward(self, sound, mask, log=None):
        if log is not None:
            log.append(len(sound))
        hidden = self.first(sound * mask[:, None]).tanh()
        hidden = self.norm(hidden) if self.step is None else self.step(self, hidden, mask)
        return self.second(hidden).transpose(1, 2), hidden


class Listener(transformers.PreTrainedModel):
    config_class = transformers.PreTrainedConfig

    def __init__(self, step=lambda encoder, hidden, mask: hidden):
        super().__init__(transformers.PreTrainedConfig())
        torch.manual_seed(0)
        self.decoder = example_model("llama")
        self.gain = nn.Parameter(torch.full((3, 1), 1.5))
        self.encoder = Encoder(step)
        self.projector = nn.Linear(8, self.decoder.config.hidden_size)

    def forward(self, input_ids, sound=None, mask=None):
        embeddings = self.decoder.get_input_embeddings()(input_ids)
        if sound is not None:
            features, hidden = self.encoder(sound * self.gain, mask)
            features = features + hidden.mT
            embeddings = torch.cat([self.projector(features).flatten(0, 1)[None], embeddings], 1)
        return {"logits": self.decoder(inputs_embeds=embeddings, use_cache=False).logits}


def clips(lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {
        "input_ids": torch.randint(3, 100, (1, LENGTH), generator=generator),
        "sound": torch.randn(len(lengths), 3, 6, generator=generator),
        "mask": torch.arange(6) < torch.tensor(lengths)[:, None],
    }


def test_any_number_of_samples_is_exact_and_each_runs_once():
    def lay_out(encoder, hidden, mask):  # as convolutions do, differently for one sample than for several
        return hidden.mT.contiguous().mT if len(hidden) > 1 else hidden

    stock, draw = Listener(lay_out), random.Random(0)
    batches = [clips([draw.randint(1, 6) for _ in range(count)], count) for count in (7, 2, 1, 3, 4)]
    expected = [run_step(stock, batch) for batch in batches]

    def rank():
        model = spcore.parallelize(stock)
        for batch, reference in zip(batches, expected, strict=True):
            step, count = run_step(model, batch), len(batch["sound"])
            assert_same_step(step, reference)
            split = split_of(model, "encoder")
            if count == 1:
                assert split.by == "whole" and "only one sample" in split.why
                continue
            assert split.by == "sample" and sum(split.samples) == count and max(split.samples) == -(-count // 3)
            assert step.tokens["encoder"] * count == reference.tokens["encoder"] * (split.samples[dist.get_rank()] or 1)

    run_ranks(rank, 3)


def keep_mean(encoder, hidden, mask):
    encoder.mean = hidden.detach().mean()
    return hidden


def skip_at_random(encoder, hidden, mask):
    if encoder.training and torch.rand(()) < 1e-9:
        return hidden
    return hidden + encoder.second(hidden)


def average_into_weight(encoder, hidden, mask):
    encoder.first.bias.data.lerp_(hidden.detach().mean((0, 2)), 0.1)
    return hidden


DEPENDENT = {
    "normalises over all samples": None,
    "depends on the other samples": lambda _, hidden, mask: hidden + 1e-9 * hidden.mean(0),
    "its place among them": lambda _, hidden, mask: hidden + torch.arange(len(hidden))[:, None, None],
    "a sample's result depends": lambda encoder, hidden, mask: hidden - encoder.training * hidden.mean(0),
    "on the other samples": lambda _, hidden, mask: hidden / mask.sum(1).max(),
    "is not made of those for each": lambda _, hidden, mask: hidden[..., : mask.sum(1).max()],
    "or on its place": lambda encoder, hidden, mask: hidden / mask.sum(1).max() if encoder.training else hidden,
    "writes to its own weights": average_into_weight,
    "keeps a tensor": keep_mean,
    "LayerDrop": skip_at_random,
    "NumPy's generator": lambda _, hidden, mask: hidden + 0 * np.random.rand(len(hidden)).sum(),
}


def test_a_tower_whose_samples_depend_on_each_other_runs_whole(caplog):
    """The first batch has clips of one length, which hide a batch-wide maximum."""
    batches = [clips([6, 6, 6]), clips([2, 6, 3])]

    def rank():
        for reason, step in DEPENDENT.items():
            stock, model = Listener(step), spcore.parallelize(Listener(step))
            for batch in batches:
                assert_same_step(run_step(model, batch), run_step(stock, batch))
            torch.testing.assert_close(model.state_dict(), stock.state_dict())
            split = split_of(model, "encoder")
            assert split.by == "whole" and reason in split.why, (reason, split)
            assert split.why in repr(spcore.explain(model)) and any(reason in line for line in caplog.messages)

    run_ranks(rank, 2)


class Cropper(transformers.PreTrainedModel):
    """An encoder that is told each clip's sizes."""

    config_class = transformers.PreTrainedConfig

    def __init__(self, scale):
        super().__init__(transformers.PreTrainedConfig())
        self.first = nn.Conv1d(3, 8, 1)
        self.scale = scale

    def forward(self, sound, sizes):
        return self.first(sound) * self.scale(sizes, len(sound))


@pytest.mark.parametrize(
    ("scale", "batches", "reason"),
    [
        (
            lambda sizes, count: torch.tensor(sizes[:count])[:, None, None],
            [[2, 2, 5]],
            "`sizes` may list the samples",
        ),
        (
            lambda sizes, count: sizes.diff()[:count, None, None],
            [torch.tensor([0, 2, 4, 9])],
            "`sizes` may list the samples",
        ),
        (
            lambda sizes, count: sizes[:, 1].max(),
            [torch.tensor([[2, 4], [9, 4], [3, 4]]), torch.tensor([[2, 4], [9, 4], [3, 5]])],
            "depends on the other samples",
        ),
    ],
    ids=["list", "edges", "widest"],
)
def test_sizes_that_two_samples_would_not_show(scale, batches, reason):
    stock, sound = Listener(), clips([6, 6, 6])["sound"]
    stock.encoder = Cropper(scale)

    def rank():
        model = spcore.parallelize(copy.deepcopy(stock))
        for sizes in batches:
            torch.testing.assert_close(model.encoder(sound, sizes), stock.encoder(sound, sizes))
        assert reason in split_of(model, "encoder").why

    run_ranks(rank, 2)


def test_a_rank_whose_samples_use_no_trained_weight_joins_the_backward_pass():
    def adapt_short_clips(encoder, hidden, mask):
        return torch.stack(
            [clip if row.all() else encoder.adapter(clip) for clip, row in zip(hidden, mask, strict=True)]
        )

    stock, batch = Listener(adapt_short_clips).requires_grad_(False), clips([6, 3])
    stock.encoder.adapter = nn.Linear(6, 6)
    stock.projector.requires_grad_()

    def rank():
        model = spcore.parallelize(copy.deepcopy(stock))
        assert_same_step(run_step(model, batch), run_step(stock, batch))
        assert split_of(model, "encoder").by == "sample"

    run_ranks(rank, 2, timeout=30)


def test_batch_norm_in_eval_mode_and_dropout_are_split_by_sample():
    def rank():
        stock, batch = Listener(None), clips([6, 6])
        stock.encoder.norm.eval()
        model = spcore.parallelize(copy.deepcopy(stock))
        assert_same_step(run_step(model, batch), run_step(stock, batch))
        assert split_of(model, "encoder").by == "sample"

        model = spcore.parallelize(Listener(lambda _, hidden, mask: nn.functional.dropout(hidden, 0.5, _.training)))
        _, dropped = model.encoder(batch["sound"], batch["mask"])
        assert split_of(model, "encoder").by == "sample" and not torch.equal(dropped[0] == 0, dropped[1] == 0)

    run_ranks(rank, 2)


def test_an_argument_that_the_tower_fills_makes_it_run_whole():
    def rank():
        model, batch, log = spcore.parallelize(Listener()), clips([6, 2, 3]), []
        model.encoder(batch["sound"], batch["mask"], log=log)
        assert log == [3] and "`log`" in split_of(model, "encoder").why

    run_ranks(rank, 2)


def test_hooks_inside_join_the_proof():
    def rank():
        batch, seen = clips([6, 4, 5]), []
        stock, model = Listener(), spcore.parallelize(Listener())
        for each in (stock, model):
            each.encoder.first.register_forward_hook(lambda module, args, output: output - output.mean(0))
        assert_same_step(run_step(model, batch), run_step(stock, batch))

        model = spcore.parallelize(Listener())
        model.encoder.first.register_forward_hook(lambda module, args, output: seen.append(len(output)))
        model(**batch)
        assert seen == [split_of(model, "encoder").samples[dist.get_rank()]]
        model.encoder.first.register_forward_hook(lambda module, args, output: seen.clear() or output.cumsum(0))
        with pytest.raises(spcore.UnsupportedModelError, match="with the hooks in it"):
            model(**batch)

    run_ranks(rank, 2)


def test_a_bad_sample_fails_on_every_rank():
    def check_range(encoder, hidden, mask):
        if not mask.any(1).all():
            raise ValueError("an empty clip")
        return hidden

    def rank():
        stock, model = Listener(check_range), spcore.parallelize(Listener(check_range))
        model(**clips([3, 6]))
        with pytest.raises((ValueError, spcore.SpcoreError), match="an empty clip"):
            model(**clips([0, 6]))
        assert_same_step(run_step(model, clips([3, 6])), run_step(stock, clips([3, 6])))

    run_ranks(rank, 2)


def test_a_bad_sample_is_reported_while_the_others_wait_for_a_weight():
    def check_range(encoder, hidden, mask):
        if not mask.any(1).all():
            raise ValueError("an empty clip")
        return hidden

    def rank():
        model = spcore.parallelize(Listener(check_range))
        mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("replicas", "shards"))["shards"]
        for module in (model.encoder.first, model.encoder.second, model):
            fully_shard(module, mesh=mesh)
        model(**clips([3, 6]))["logits"].sum().backward()
        model(**clips([0, 6]))

    with pytest.raises(Exception, match="an empty clip"):
        run_ranks(rank, 2, timeout=30)


@pytest.mark.slow
def test_data_parallel_groups_may_have_other_samples_or_none():
    """Two groups of two. They meet their first sound in different steps, so their proofs are out of step."""
    text = {"input_ids": clips([1])["input_ids"]}
    steps = [(clips([6, 2, 3]), text), (clips([4, 5], 1), clips([3], 2)), (clips([1, 2]), clips([6, 5, 4], 3))]
    stock = Listener()

    def gradients(model, batches):
        model.zero_grad()
        for batch in batches:
            (model(**batch)["logits"].square().mean() / len(batches)).backward()
        grads = {name.removeprefix("module."): weight.grad for name, weight in model.named_parameters()}
        return {name: grad.full_tensor() if hasattr(grad, "placements") else grad for name, grad in grads.items()}

    expected = [copy.deepcopy(gradients(stock, batches)) for batches in steps]

    def rank():
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "sp"))
        sharded, plain = (spcore.parallelize(Listener(), mesh["sp"]) for _ in range(2))
        for module in (sharded.encoder.first, sharded.encoder.second, *sharded.decoder.model.layers, sharded):
            fully_shard(module)
        for model in (sharded, DistributedDataParallel(plain, find_unused_parameters=True)):
            for batches, reference in zip(steps, expected, strict=True):
                actual = gradients(model, [batches[mesh["dp"].get_local_rank()]])
                torch.testing.assert_close(actual, reference, rtol=1e-4, atol=1e-5)
            assert split_of(model, "encoder").by == "sample"

    run_ranks(rank, 4)


# Models of transformers.


def got_ocr2():
    model = tiny("got_ocr2")
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(3, 100, (3, LENGTH), generator=generator)
    tokens[:, 2] = model.config.image_token_id
    return model, {
        "input_ids": tokens,
        "labels": tokens,
        "pixel_values": torch.randn(3, 3, 64, 64, generator=generator),
    }


def test_a_windowed_tower_passes_the_conformance_kit():
    model, batch = got_ocr2()
    assert [tower.split for tower in spcore.detect(model).towers] == ["sample", "token"]
    check_family(model, {**batch, "output_hidden_states": True}, ranks=2, strategies=["ring"])


@pytest.mark.full
def test_lora_frozen_towers_and_generation_on_more_ranks_than_samples():
    peft = pytest.importorskip("peft")
    base, batch = got_ocr2()
    prompt = {name: batch[name] for name in ("input_ids", "pixel_values")}

    def rank():
        for targets in (["qkv", "q_proj"], ["q_proj"]):
            torch.manual_seed(0)
            stock = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(target_modules=targets))
            enlarge_weights(stock)
            model = spcore.parallelize(copy.deepcopy(stock))
            model.gradient_checkpointing_enable()
            model.enable_input_require_grads()
            assert_same_step(run_step(model, batch), run_step(stock, batch))
        texts = [each.eval().generate(**prompt, max_new_tokens=3, do_sample=False) for each in (model, stock)]
        assert torch.equal(*texts)
        with torch.autocast("cpu", torch.bfloat16):
            model(**batch)
        assert sorted(split_of(model, "base_model.model.model.vision_tower").samples) == [0, 1, 1, 1]

    run_ranks(rank, 4)


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "tower"), [("minicpmv4_6", "model.vision_tower"), ("blip", "vision_model")])
def test_ragged_images_and_inline_attention(model_type, tower):
    """MiniCPM-V has images of several sizes in one strip, and drops tokens between its layers."""
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    stock = tiny_model(model_type, "multimodal")
    batch = inputs_for(copy.deepcopy(stock)).batches[0]
    expected = training_step(copy.deepcopy(stock), batch)

    def rank():
        model = spcore.parallelize(stock, keep_logits=True)
        assert_same_step(training_step(model, batch), expected)
        assert [split.by for split in spcore.explain(model).splits] == ["sample", "token"]
        assert all(split_of(model, tower).samples)

    run_ranks(rank, 2)


def test_a_text_encoder_falls_back_too_unless_its_input_is_packed():
    stock = tiny("bart", "AutoModelForSeq2SeqLM")
    layer = stock.model.encoder.layers[0]
    layer.fc1 = nn.Sequential(Drifting(), layer.fc1)
    tokens = torch.randint(3, 100, (2, LENGTH), generator=torch.Generator().manual_seed(0))
    batch = {"input_ids": tokens, "labels": tokens}

    def rank():
        model = spcore.parallelize(copy.deepcopy(stock))
        assert_same_step(run_step(model, batch), run_step(stock, batch))
        assert split_of(model, "model.encoder").by == "sample"
        with pytest.raises(spcore.UnsupportedModelError, match="cannot keep packed documents apart"):
            model.model.encoder(input_ids=tokens, position_ids=torch.arange(LENGTH).expand(2, -1) % 5)

    run_ranks(rank, 2)


class Drifting(nn.Module):
    """Mixes an image's patches, and counts its calls."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, hidden):
        self.calls += 1
        return hidden + hidden.roll(1, 1)


def test_a_tower_that_the_guard_refuses_falls_back_and_its_first_try_leaves_no_trace():
    stock = tiny("llava", vision_config={"model_type": "dinov2"})
    last = stock.model.vision_tower.encoder.layer[-1]
    last.norm2 = nn.Sequential(last.norm2, Drifting())
    tokens = torch.randint(3, 100, (2, 20), generator=torch.Generator().manual_seed(0))
    tokens[:, 1:17] = stock.config.image_token_id
    batch = {"input_ids": tokens, "labels": tokens, "pixel_values": torch.randn(2, 3, 56, 56)}
    batch["vision_feature_layer"] = -1

    def rank():
        model = spcore.parallelize(copy.deepcopy(stock))
        assert_same_step(run_step(model, batch), run_step(stock, batch))
        torch.testing.assert_close(model.state_dict(), stock.state_dict())
        split = spcore.explain(model).splits[0]
        assert split.by == "sample" and "mixes tokens" in split.why
        assert [plan.name for plan in spcore.explain(model).towers] == ["model.language_model"]

    run_ranks(rank, 2)


def test_a_failed_allocation_or_an_odd_batch_leaves_no_lasting_fallback(monkeypatch):
    stock = tiny("llava", vision_config={"model_type": "dinov2"})
    pixels, failures = torch.randn(2, 3, 56, 56), []

    def describe_batch(self, hidden):
        if failures:
            raise failures.pop()
        original(self, hidden)

    original = TowerPass._describe_batch
    monkeypatch.setattr(TowerPass, "_describe_batch", describe_batch)

    def rank():
        model = spcore.parallelize(stock)
        failures.append(RuntimeError("DefaultCPUAllocator: can't allocate memory"))
        with pytest.raises(RuntimeError, match="allocate"):
            model.model.vision_tower(pixels)
        failures.append(spcore.SpcoreError("These inputs are odd."))
        for way in ("sample", "token"):
            model.model.vision_tower(pixels)
            assert spcore.explain(model).splits[0].by == way

    run_ranks(rank, 2)


@pytest.mark.parametrize(
    ("model_type", "settings", "cause"),
    [
        ("swin", {}, "shifted windows"),
        ("wavlm", {"conv_dim": [8] * 7}, "`encoder.layers`"),
        ("convnext", {}, "ConvNextModel"),
    ],
)
def test_an_encoder_alone_is_refused(model_type, settings, cause):
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    with pytest.raises(spcore.UnsupportedModelError, match=f"{cause}.*data parallelism"):
        spcore.parallelize(model)
