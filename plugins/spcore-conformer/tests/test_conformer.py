import copy
import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from spcore_conformer import examples, strips
from spcore_conformer.stretches import union
from torch.utils._python_dispatch import TorchDispatchMode

import spcore
from spcore.testing import (
    assert_same_step,
    check_family,
    enlarge_weights,
    example_model,
    run_ranks,
    run_step,
)

pytestmark = pytest.mark.timeout(120)
IS_OLD = transformers.__version__.startswith("5.17")
SMALL = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 48}
SEAMLESS = {
    "hidden_size": 32,
    "speech_encoder_layers": 2,
    "speech_encoder_attention_heads": 4,
    "speech_encoder_intermediate_size": 48,
    "speech_encoder_layerdrop": 0.0,
    "feature_projection_input_dim": 16,
    "conv_depthwise_kernel_size": 7,
    "add_adapter": False,
}
GRANITE = {
    "input_dim": 16,
    "num_layers": 2,
    "hidden_dim": 32,
    "num_heads": 4,
    "dim_head": 8,
    "context_size": 5,
    "dropout": 0.0,
}


def lengths_mask(frames):
    """Of three clips, one is whole, and one mostly padding."""
    return torch.arange(frames) < torch.tensor([[frames * 2 // 3 + 1], [frames], [frames // 3 + 1]])


def built(folder, model_class, config_class, **settings):
    modeling = pytest.importorskip(f"transformers.models.{folder}.modeling_{folder}")
    configuration = pytest.importorskip(f"transformers.models.{folder}.configuration_{folder}")
    torch.manual_seed(0)
    model = getattr(modeling, model_class)(getattr(configuration, config_class)(**settings))
    enlarge_weights(model)
    return model.train()


def clips(frames, features="input_features", mask="attention_mask", width=16):
    batch = {features: torch.randn(3, frames, width, generator=torch.Generator().manual_seed(1))}
    return batch if mask is None else {**batch, mask: lengths_mask(frames)}


def in_float64(model, batch):
    """For a tiny model whose stock gradients are themselves off by more than the tolerance in float32."""
    return model.double(), {
        name: value.double() if value.is_floating_point() else value for name, value in batch.items()
    }


def wav2vec2_conformer(positions):
    model = example_model("wav2vec2-conformer", position_embeddings_type=positions).wav2vec2_conformer
    return model, {"input_values": torch.randn(3, 90), "attention_mask": lengths_mask(90).long()}


def gemma3n(**settings):
    batch = clips(70, "audio_mel", None)
    return example_model("gemma3n_audio", **settings), {**batch, "audio_mel_mask": ~lengths_mask(70)}


def parakeet(**settings):
    batch = clips(30, mask=None if IS_OLD else "attention_mask")  # there, a query in the padding gives zeros
    return example_model("parakeet_ctc", encoder_config=settings).encoder, batch


def phi4(frames=100):
    settings = {"num_blocks": 2, "input_size": 16, "nemo_conv_channels": 8, "bias_max_distance": 6}
    widths = dict.fromkeys(["ext_pw_out_channel", "depthwise_separable_out_channel"], 32)
    model = built(
        "phi4_multimodal", "Phi4MultimodalAudioModel", "Phi4MultimodalAudioConfig", **SMALL, **settings, **widths
    )
    model.eval()  # training draws the mask from NumPy's generator
    return in_float64(model, clips(frames, "hidden_states", "mask"))


def granite(folder, name, **settings):
    model = built(folder, f"{name}CTCEncoder", f"{name}EncoderConfig", **GRANITE, **settings)
    return model, clips(18, "hidden_states", None)


def seamless(folder, name, **settings):
    return built(folder, f"{name}SpeechEncoder", f"{name}Config", **SEAMLESS, **settings), clips(19)


def cohere():
    config = {**examples["parakeet_ctc"].config["encoder_config"], "num_key_value_heads": 4, "head_dim": 8}
    return in_float64(built("cohere_asr_v2", "CohereAsrV2Encoder", "CohereAsrV2EncoderConfig", **config), clips(120))


def fun_asr():
    rates = dict.fromkeys(["hidden_dropout", "attention_dropout", "activation_dropout"], 0.0)
    sizes = {"num_hidden_layers": 3, "num_timestamp_prediction_layers": 1, "num_mel_bins": 8, "num_stacked_frames": 2}
    model = built("fun_asr_nano", "FunAsrNanoEncoder", "FunAsrNanoEncoderConfig", **SMALL, **rates, **sizes)
    return model, clips(17, mask="input_features_mask", width=model.config.input_size)


ENCODERS = {
    "gemma4": lambda: (example_model("gemma4_audio"), clips(70)),
    "gemma4 looking ahead": lambda: (example_model("gemma4_audio", attention_context_right=3), clips(70)),
    "gemma3n": gemma3n,
    "gemma3n looking ahead": partial(gemma3n, conf_attention_context_left=7, conf_attention_context_right=2),
    "granite": partial(granite, "granite_speech", "GraniteSpeech"),
    "granite plus": partial(granite, "granite_speech_plus", "GraniteSpeechPlus", conv_kernel_size=4),
    "parakeet": parakeet,
    "lasr": lambda: (example_model("lasr_ctc").encoder, clips(90)),
    "cohere": cohere,
    "fun-asr": fun_asr,
    "phi4": phi4,
    "wav2vec2-bert": lambda: (example_model("wav2vec2-bert").wav2vec2_bert, clips(17)),
    "wav2vec2-conformer": partial(wav2vec2_conformer, "relative"),
    "wav2vec2-conformer rotary": partial(wav2vec2_conformer, "rotary"),
    "seamless": partial(seamless, "seamless_m4t", "SeamlessM4T"),
    "seamless v2": partial(
        seamless, "seamless_m4t_v2", "SeamlessM4Tv2", speech_encoder_chunk_size=4, speech_encoder_left_chunk_num=1
    ),
}
COVERING = ("gemma4", "granite", "parakeet", "wav2vec2-bert")


def assert_exact(stock, batch):
    """Returns the split step, and the stock one."""
    reference = copy.deepcopy(stock)
    model = spcore.parallelize(copy.deepcopy(stock))
    expected, step = run_step(reference, batch), run_step(model, batch)
    # Some norms compute in float32 whatever the model's dtype.
    assert_same_step(step, expected, tolerance=1e-5 if next(stock.parameters()).dtype == torch.float64 else 1e-4)
    torch.testing.assert_close(dict(model.named_buffers()), dict(reference.named_buffers()), rtol=1e-4, atol=1e-5)
    return step, expected


def assert_exact_and_split(stock, batch):
    assert {(tower.kind, tower.plugin) for tower in spcore.detect(stock).towers if not tower.replicated} == {
        ("audio", "spcore-conformer")
    }
    step, expected = assert_exact(stock, batch)
    tower, total = max(expected.tokens.items(), key=lambda item: item[1])
    assert 0 < step.tokens[tower] <= 1.2 * total / dist.get_world_size()


@pytest.mark.parametrize(
    "name", [name if name in COVERING else pytest.param(name, marks=pytest.mark.slow) for name in ENCODERS]
)
def test_padded_clips_in_training(name):
    """Three clips on two ranks: one of them is cut."""
    run_ranks(assert_exact_and_split, 2, *ENCODERS[name]())


@pytest.mark.full
@pytest.mark.parametrize("ranks", [1, 5])
@pytest.mark.parametrize("name", ENCODERS)
def test_other_numbers_of_ranks(name, ranks):
    run_ranks(assert_exact, ranks, *ENCODERS[name]())


@pytest.mark.parametrize(
    "model_type", [name if name == "parakeet_ctc" else pytest.param(name, marks=pytest.mark.full) for name in examples]
)
def test_the_examples_conform(model_type):
    check_family(model_type, ranks=2, strategies=["ring"])


def test_a_centred_convolution_equals_the_whole_one():
    """Drawn layouts, with gaps and empty ranks, and halos that reach past several ranks and clips."""

    def main():
        model = spcore.parallelize(example_model("lasr_ctc").encoder)
        groups = []
        model.layers[0].register_forward_hook(lambda *_: groups.append(spcore.current_shard().layout.group))
        model(**clips(40, mask=None))
        draws = random.Random(0)
        torch.manual_seed(0)
        for _ in range(25):
            lengths = [draws.randint(1, 6) for _ in range(draws.randint(1, 3))]
            before, after = draws.randint(0, 5), draws.randint(0, 5)
            owners = [draws.randrange(3) for _ in range(sum(lengths))]
            owned = [union((i, i + 1) for i, owner in enumerate(owners) if owner == rank) for rank in range(3)]
            layout = spcore.Layout(groups[0], owned)
            shard = SimpleNamespace(
                layout=layout, forward=SimpleNamespace(documents=np.array(lengths), past=0, memo={})
            )
            convolve = partial(F.conv1d, weight=torch.randn(3, 2, before + after + 1))
            whole = torch.randn(sum(lengths), 2)
            expected = torch.cat([convolve(F.pad(clip.T, (before, after))).T for clip in whole.split(lengths)])
            local = spcore.centred_convolution(shard, convolve, layout.split(whole), before=before, after=after)
            torch.testing.assert_close(layout.gather(local), expected)

    run_ranks(main, 3)


class Largest(TorchDispatchMode):
    """Notes the most elements that any result's storage has."""

    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if type(result) is torch.Tensor:
            self.elements = max(self.elements, result.untyped_storage().nbytes() // result.element_size())
        return result


@pytest.mark.parametrize("name", ["parakeet", pytest.param("gemma4", marks=pytest.mark.slow)])
def test_nothing_is_length_by_length(name, monkeypatch):
    monkeypatch.setattr(strips, "_CPU_SCORES", 1)
    length = 700
    stock, _ = ENCODERS[name]()
    frames = length * (2 if name == "parakeet" else 4)
    batch = {"input_features": torch.randn(1, frames, 16), "attention_mask": torch.ones(1, frames, dtype=torch.bool)}

    def main():
        model = spcore.parallelize(stock)
        with Largest() as largest:
            step = run_step(model, batch)
        assert largest.elements < length**2
        return step

    assert_same_step(run_ranks(main, 2)[0], run_step(stock, batch))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["parakeet", pytest.param("gemma4", marks=pytest.mark.full)])
def test_more_ranks_than_tokens(name):
    stock, _ = ENCODERS[name]()
    run_ranks(assert_exact, 4, stock, {"input_features": torch.randn(1, 6 if name == "parakeet" else 12, 16)})


def test_attention_dropout_draws_alike_in_both_passes():
    def main():
        # No padding: there the stock gradient is not the derivative, since the mask's value swallows the scores.
        stock, batch = in_float64(parakeet(attention_dropout=0.3)[0], clips(30, mask=None))
        model = spcore.parallelize(stock)
        weight = model.layers[0].self_attn.relative_k_proj.weight

        def loss(seed=0):
            torch.manual_seed(seed)
            return model(**batch).last_hidden_state.sin().sum()

        first = loss()
        first.backward()
        with torch.no_grad():
            assert loss(seed=1) != first
            step = 1e-5 * F.normalize(weight.grad, dim=(0, 1))
            weight += step
            above = loss()
            weight -= 2 * step
            torch.testing.assert_close((above - loss()) / 2e-5, weight.grad.norm(), rtol=1e-5, atol=0)

    run_ranks(main, 2)


@pytest.mark.slow
def test_adapters_on_the_convolution_and_the_positions():
    from peft import LoraConfig, inject_adapter_in_model

    stock, batch = parakeet()
    config = LoraConfig(r=32, target_modules=["depthwise_conv", "relative_k_proj", "q_proj"], init_lora_weights=False)
    run_ranks(assert_exact, 2, inject_adapter_in_model(config, stock), batch)


@pytest.mark.full
def test_phi4_beyond_its_500_tokens():
    stock, batch = phi4(4200)
    run_ranks(assert_exact, 2, stock, {name: value[:1] for name, value in batch.items()})  # stock fails on several


@pytest.mark.full
@pytest.mark.parametrize("name", [*COVERING, "gemma3n"])
def test_fsdp2_with_checkpointing_and_then_autocast(name):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
    from torch.distributed.fsdp import fully_shard

    def main(stock, batch):
        expected = run_step(copy.deepcopy(stock), batch)
        model = spcore.parallelize(copy.deepcopy(stock))
        with torch.autocast("cpu", torch.bfloat16):
            rounded, stock_rounded = run_step(model, batch), run_step(copy.deepcopy(stock), batch)

        def error(step):
            return sum(
                (step.gradients[key] - grad).square().sum()
                for key, grad in expected.gradients.items()
                if grad is not None
            ).sqrt()

        assert error(rounded) < 2 * error(stock_rounded)

        model = copy.deepcopy(stock)
        found = spcore.detect(model)
        layers = [layer for _, layer in found.layers(found.towers[0])]
        apply_activation_checkpointing(model, check_fn=lambda module: module in layers)
        for module in *layers, model:
            fully_shard(module)
        step = run_step(spcore.parallelize(model), batch)
        step.gradients = {
            key.replace("._checkpoint_wrapped_module", ""): None if grad is None else grad.full_tensor()
            for key, grad in step.gradients.items()
        }
        assert_same_step(step, expected)

    stock, batch = ENCODERS[name]()
    run_ranks(main, 2, stock, batch)


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_recomputed_batch_norm_keeps_the_stock_buffers(reentrant):
    stock, batch = parakeet()
    getattr(stock, "activation_checkpointing_enable", stock.gradient_checkpointing_enable)({"use_reentrant": reentrant})
    run_ranks(assert_exact, 2, stock, batch)
