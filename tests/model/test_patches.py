import copy
import threading
from types import MethodType, SimpleNamespace

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama
from transformers.models.llama.modeling_llama import LlamaMLP

import spcore
from spcore import Patch, PatchTable, PluginError, Template
from spcore.testing import assert_same_step, example_batch, example_model, run_ranks, run_step

HOME = "transformers.models.{model_type}.modeling_{model_type}"
LLAMA = HOME.format(model_type="llama")
MLP, ROTARY = f"{HOME}.*MLP.forward", f"{HOME}.rotate_half"


def doubled(original, *args, **kwargs):
    return 2 * original(*args, **kwargs)


def tripled(original, *args, **kwargs):
    return 3 * original(*args, **kwargs)


def from_scratch(original, self, x):
    return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


@pytest.fixture
def plugin():
    """`plugin(answer)` registers a plugin whose `spcore_patch` gives `answer`, or `answer(tower)`."""
    names = []

    def register(answer, name="toy"):
        @spcore.hookimpl
        def spcore_patch(tower):
            return answer(tower) if callable(answer) else answer

        spcore.register_plugin(type("Toy", (), {"spcore_patch": staticmethod(spcore_patch)})(), name)
        names.append(name)

    yield register
    for name in names:
        spcore.unregister_plugin(name)


@pytest.fixture
def stock():
    model = example_model("llama")
    batch = example_batch(model, 15)
    return SimpleNamespace(model=model, batch=batch, step=run_step(model, batch))


def scaled_step(model, batch, mlp=1, rotary=1):
    """What the stock model gives if the two targets' results are scaled for the whole process."""
    forward, rotate_half = LlamaMLP.forward, modeling_llama.rotate_half
    with pytest.MonkeyPatch.context() as patcher:
        patcher.setattr(LlamaMLP, "forward", lambda self, x: mlp * forward(self, x))
        patcher.setattr(modeling_llama, "rotate_half", lambda x: rotary * rotate_half(x))
        return run_step(model, batch)


def listed(model):
    return [(patch.path, patch.plugin, patch.template, patch.replacement) for patch in spcore.detect(model).patches]


@pytest.mark.parametrize("target", [MLP, f"{LLAMA}.LlamaMLP.forward", (LlamaMLP, "forward")])
def test_each_way_to_name_a_method(plugin, stock, target):
    plugin([Patch(target, doubled)])
    assert listed(stock.model) == [(f"{LLAMA}.LlamaMLP.forward", "toy", "", doubled)]
    expected = scaled_step(stock.model, stock.batch, mlp=2)
    assert_same_step(run_step(spcore.parallelize(stock.model), stock.batch), expected)


def test_patches_act_in_recomputation_on_one_model_until_restored(plugin, stock):
    plugin([Patch(MLP, doubled), Patch(ROTARY, tripled)])
    expected, before = scaled_step(stock.model, stock.batch, mlp=2, rotary=3), dict(vars(modeling_llama))

    def run():
        for reentrant in (False, True):
            model = spcore.parallelize(copy.deepcopy(stock.model))
            enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
            enable({"use_reentrant": reentrant})
            assert_same_step(run_step(model, stock.batch), expected)
            assert_same_step(run_step(copy.deepcopy(model), stock.batch), expected)
            assert_same_step(run_step(stock.model, stock.batch), stock.step)
            with spcore.unsplit(model):
                assert_same_step(run_step(model, stock.batch), stock.step)
            assert_same_step(run_step(spcore.restore(model), stock.batch), stock.step)
            assert not any("forward" in vars(layer.mlp) for layer in model.model.layers)
            assert modeling_llama.rotate_half is before["rotate_half"]

    run_ranks(run, 2)


def test_a_model_on_another_thread_is_not_patched_meanwhile(plugin, stock):
    plugin([Patch(ROTARY, tripled)])
    model, steps = spcore.parallelize(copy.deepcopy(stock.model)), []
    thread = threading.Thread(target=lambda: steps.append(run_step(stock.model, stock.batch)))
    model.model.layers[0].register_forward_hook(lambda *_: thread.start() or thread.join())
    model(**stock.batch)
    assert_same_step(steps[0], stock.step)


def test_a_failing_replacement_leaves_the_function_stock(plugin, stock):
    plugin([Patch(ROTARY, lambda original, x: 1 / 0)])
    before = modeling_llama.rotate_half
    with pytest.raises(ZeroDivisionError):
        spcore.parallelize(stock.model)(**stock.batch)
    assert modeling_llama.rotate_half is before


def test_a_template_is_shared_and_a_models_own_entry_wins(plugin, stock):
    template = Template("scaled", [Patch(MLP, doubled), Patch(ROTARY, doubled)])
    plugin(PatchTable({"llama": [Patch((LlamaMLP, "forward"), tripled), template], "mistral": [template]}).patches)
    plugin(PatchTable({"qwen2": [template]}).patches, "borrower")
    assert sorted(listed(stock.model)) == [
        (f"{LLAMA}.LlamaMLP.forward", "toy", "", tripled),
        (f"{LLAMA}.rotate_half", "toy", "scaled", doubled),
    ]
    for model_type, owner in (("mistral", "toy"), ("qwen2", "borrower")):
        home = HOME.format(model_type=model_type)
        paths = (f"{home}.{model_type.title()}MLP.forward", f"{home}.rotate_half")
        assert listed(example_model(model_type)) == [(path, owner, "scaled", doubled) for path in paths]
    assert listed(example_model("gemma")) == []
    expected = scaled_step(stock.model, stock.batch, mlp=3, rotary=2)
    assert_same_step(run_step(spcore.parallelize(stock.model), stock.batch), expected)


def test_an_entry_for_a_subclass_wins_on_its_instances_alone(plugin, stock):
    first, second = (layer.mlp for layer in stock.model.model.layers)
    second.__class__ = type("Special", (LlamaMLP,), {})
    plugin(
        PatchTable({"llama": [Patch((type(second), "forward"), tripled), Template("t", [Patch(MLP, doubled)])]}).patches
    )
    found = {patch.replacement: patch.instances for patch in spcore.detect(stock.model).patches}
    assert found == {doubled: (first,), tripled: (second,)}


@pytest.mark.parametrize("target", [MLP, ROTARY])
def test_a_backends_patch_nests_inside_and_goes_by_device(plugin, stock, target):
    calls = []

    def noting(name):
        return lambda original, *args: calls.append(name) or original(*args)

    plugin([Patch(target, noting("family"))], "a")
    plugin([Patch(target, noting("host"), device="cpu"), Patch(target, noting("elsewhere"), device="meta")], "b")
    assert_same_step(run_step(spcore.parallelize(stock.model), stock.batch), stock.step)
    assert calls[:2] == ["family", "host"]
    assert calls == calls[:2] * (len(calls) // 2)


@pytest.mark.parametrize(
    ("patch", "problem"),
    [
        (Patch(f"{HOME}.gone", doubled), rf"{LLAMA}\.gone.*no such function"),
        (Patch(f"{HOME}.*Gone.forward", doubled), "Gone.forward.*no such function"),
        (Patch(f"{HOME}.Gone.forward", doubled), "Gone.forward.*AttributeError"),
        (Patch("nowhere.function", doubled), "nowhere.function.*ModuleNotFoundError"),
        (Patch((LlamaMLP, "gone"), doubled), rf"{LLAMA}\.LlamaMLP\.gone.*no such function"),
        (Patch(LlamaMLP, doubled), "TypeError"),
        (Patch(f"{HOME}.LlamaMLP", doubled), "only functions"),
        (Patch((torch.Tensor, "add"), doubled), "only functions"),
        (Patch(f"{HOME}.LlamaRotaryEmbedding.compute_default_rope_parameters", doubled), "only functions"),
        (Patch(ROTARY, "math:gone"), "rotate_half.*no attribute 'gone'"),
        (Patch(ROTARY, "math:pi"), "not callable"),
        (Patch(MLP, lambda original, self, hidden: None), "signature has changed.*expects `hidden`"),
        (Patch(MLP, lambda original, self: None), "signature has changed.*now takes `x`"),
        (Patch(ROTARY, lambda original, x, *, dim: None), "signature has changed.*no longer takes `dim`"),
        (Patch(f"{HOME}.apply_rotary_pos_emb", lambda original, k, q, *rest: None), "signature has changed"),
    ],
)
def test_a_bad_patch_is_named_and_nothing_changes(plugin, stock, patch, problem):
    plugin([Patch(f"{HOME}.*RMSNorm.forward", doubled), patch])
    with pytest.raises(PluginError, match=problem) as caught:
        spcore.parallelize(stock.model)
    assert "toy" in str(caught.value)
    assert transformers.__version__ in str(caught.value)
    assert not any("forward" in vars(module) for module in stock.model.modules())


@pytest.mark.parametrize("answer", [["a.path"], Template("t", []), 7])
def test_an_answer_that_is_not_patches(plugin, stock, answer):
    plugin(answer)
    with pytest.raises(PluginError, match=r"toy answered spcore_patch.*Return a list"):
        spcore.detect(stock.model)


@pytest.mark.parametrize(("first", "second"), [(MLP, (LlamaMLP, "forward")), (ROTARY, ROTARY)])
def test_two_families_may_not_patch_one_target(plugin, stock, first, second):
    plugin([Patch(first, doubled)], "one")
    plugin([Patch(second, doubled)], "two")
    with pytest.raises(PluginError, match="Both one and two patch"):
        spcore.parallelize(stock.model)


def test_a_function_that_two_towers_share_is_patched_once(plugin, stock):
    pair, replacements = torch.nn.ModuleDict({"a": stock.model, "b": example_model("llama")}), {"a.model": doubled}
    plugin(lambda tower: [Patch(ROTARY, replacements.get(tower.name, doubled))])
    assert len(listed(pair)) == 1
    replacements["b.model"] = tripled
    with pytest.raises(PluginError, match="different replacements for two towers"):
        spcore.detect(pair)


@pytest.mark.parametrize("how", ["subclass", "later subclass", "instance"])
@pytest.mark.parametrize(
    "patch", [Patch(MLP, doubled), Patch(MLP, from_scratch), Patch(MLP, from_scratch, device="cpu")]
)
def test_a_method_that_someone_else_changed_is_never_dropped(plugin, stock, how, patch):
    def forward(self, x):
        return -LlamaMLP.forward(self, x)

    mlp = stock.model.model.layers[0].mlp
    negated = type("Negated", (LlamaMLP,), {"forward": forward})
    if how == "instance":
        mlp.forward = MethodType(forward, mlp)
    else:
        mlp.__class__ = negated
    expected = scaled_step(stock.model, stock.batch, mlp=2 if patch.replacement is doubled else 1)
    plugin([patch])
    if how == "later subclass":
        mlp.__class__ = LlamaMLP
    model = spcore.parallelize(stock.model)
    if how == "later subclass":
        mlp.__class__ = negated
    if patch.replacement is doubled or patch.device:
        assert_same_step(run_step(model, stock.batch), expected)
    else:
        with pytest.raises(spcore.UnsupportedModelError, match="would drop the difference"):
            model(**stock.batch)
        assert_same_step(run_step(spcore.restore(model), stock.batch), expected)
