"""A type that no plugin names is split by what it calls, and whatever would see one shard alone is refused."""

import copy
import inspect
import sys
from types import ModuleType

import pytest
import torch
from recurrent_models import slowly_fading, text
from spcore_recurrent import recognition
from transformers.integrations import hub_kernels

import spcore
from spcore.testing import assert_same_step, run_ranks, run_step

pytestmark = pytest.mark.timeout(120)


def modeling_of(model):
    return sys.modules[type(model).__module__]


def test_the_plugin_names_no_class_of_these_models():
    model = slowly_fading("nemotron_h")
    found = spcore.detect(model)
    (tower,) = found.towers
    assert tower.plugin == "spcore-recurrent" and tower.fallback
    # The MLPs and the experts are called `mixer` too.
    assert [name for name, _ in found.attention_modules(tower)] == ["model.layers.0.mixer", "model.layers.2.mixer"]


def test_a_mixer_is_recognised_behind_a_librarys_wrapper(monkeypatch):
    stock = slowly_fading("lfm2")
    mixer = modeling_of(stock).Lfm2ShortConv
    forward = mixer.forward
    monkeypatch.setattr(mixer, "forward", lambda *args, **kwargs: forward(*args, **kwargs))
    recognition.called_functions.cache_clear()
    model = spcore.parallelize(copy.deepcopy(stock), keep_logits=True)
    assert_same_step(run_step(model, text(9)), run_step(stock, text(9)))


def test_a_mixer_that_also_mixes_in_another_way_is_refused(monkeypatch):
    """As a new type would, that shares the convolution and has a recurrence of its own."""
    model = slowly_fading("lfm2")
    modeling = modeling_of(model)
    monkeypatch.setattr(modeling, "apply_mask_to_padding_states", lambda hidden, mask: hidden.cumsum(1))
    with pytest.raises(spcore.UnsupportedModelError, match=r"Lfm2ShortConv\) mixes tokens"):
        spcore.parallelize(model)


def test_a_function_that_is_bypassed_after_the_guard_has_seen_it_is_refused(monkeypatch):
    """As a hub kernel for the caller of the scan does."""
    model = slowly_fading("mamba2")
    modeling = modeling_of(model)
    if not hasattr(modeling, "mamba2_scan_forward"):
        pytest.skip("this version of transformers calls the scan directly")
    expected = run_step(model, text(9))
    spcore.parallelize(model, keep_logits=True)
    assert_same_step(run_step(model, text(9)), expected)
    with monkeypatch.context() as patch:
        patch.setattr(modeling, "mamba2_scan_forward", lambda module, hidden_states, *args, **kwargs: hidden_states)
        with pytest.raises(spcore.UnsupportedModelError, match="without transformers' own mamba2_chunk_scan"):
            model(**text(9))
    assert_same_step(run_step(model, text(9)), expected)


def test_a_function_with_a_new_parameter_is_refused(monkeypatch):
    model = slowly_fading("lfm2")
    modeling = modeling_of(model)
    if not hasattr(modeling, "causal_conv1d_forward"):
        pytest.skip("this version of transformers passes no keywords on")
    monkeypatch.setattr(modeling, "causal_conv1d_fn", lambda hidden_states, *args, stride=1, **kwargs: hidden_states)
    with pytest.raises(spcore.SpcoreError, match="passes `stride`"):
        spcore.parallelize(model)(**text(9), stride=2)


def test_a_seq_idx_that_the_positions_do_not_confirm_is_refused():
    model = spcore.parallelize(slowly_fading("bamba"))
    with pytest.raises(spcore.SpcoreError, match="seq_idx marks documents"):
        model(**text(9), seq_idx=(torch.arange(9) > 3).int()[None])


@pytest.mark.parametrize(
    ("model_type", "shortcut", "scan", "native_name"),
    [
        ("mamba", "mamba_inner_fn", "mamba_selective_scan", "selective_scan_fn"),
        ("mamba2", "mamba2_split_conv1d_scan_combined", "mamba2_chunk_scan", "mamba_chunk_scan_combined"),
    ],
)
def test_fused_kernels_run_but_their_shortcuts_do_not(model_type, shortcut, scan, native_name, monkeypatch):
    """Doubles of mamba_ssm and causal_conv1d, behind transformers' own decorator."""
    stock = slowly_fading(model_type)
    modeling = modeling_of(stock)
    batch = text(80)
    expected = run_step(stock, batch)
    calls = []

    def without_the_package(*args, **kwargs):
        raise AssertionError("the decorator did not find the double")

    def install(name, native_name, double):
        package = ModuleType(f"double_of_{native_name}")
        setattr(package, native_name, double)
        monkeypatch.setitem(sys.modules, package.__name__, package)
        monkeypatch.delitem(hub_kernels._KERNELS_INTERNAL_PATH_MAPPINGS, native_name, raising=False)
        decorator = hub_kernels.use_kernel_func_from_hub_with_fallback(native_name, package.__name__)
        monkeypatch.setattr(modeling, name, decorator(without_the_package))

    def counted(name):
        function = getattr(modeling, name)

        def double(*args, **kwargs):
            calls.append(name)
            result = function(*args, **kwargs)
            if name == "mamba_selective_scan" and isinstance(result, tuple):
                return result[0], result[1].detach()  # mamba_ssm's last state takes no gradient
            return result

        double.__signature__ = inspect.signature(getattr(function, "forward", function))  # it decides what is passed
        return double

    def whole_layer(*args, **kwargs):
        raise LookupError("the shortcut ran")

    install("causal_conv1d_fn", "causal_conv1d_fn", counted("causal_conv1d_fn"))
    install(scan, native_name, counted(scan))
    install(shortcut, shortcut, whole_layer)
    with pytest.raises(LookupError, match="the shortcut ran"):
        stock(**batch, use_cache=False)

    def on_rank():
        model = spcore.parallelize(copy.deepcopy(stock), keep_logits=True)
        assert_same_step(run_step(model, batch), expected)
        assert set(calls) == {"causal_conv1d_fn", scan}

    run_ranks(on_rank, 2)
