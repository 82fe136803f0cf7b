"""The mask placeholder, spcore's attention and the withheld cache never pass for the real thing."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.nn.parallel import DistributedDataParallel
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, LlamaForCausalLM, LlamaModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import create_causal_mask, sdpa_mask
from transformers.models.llama.modeling_llama import repeat_kv

import spcore
from spcore import SpcoreError, UnsupportedModelError
from spcore.testing import assert_same_step, example_model, run_ranks, run_step


def labelled(ids, **more):
    return {"input_ids": ids, "labels": ids, **more}


def one_more_layer(model, decoder, hidden, attention_mask):
    """As in multi-token prediction."""
    positions = torch.arange(hidden.shape[1])[None]
    mask = create_causal_mask(model.config, hidden, attention_mask, None, position_ids=positions)
    return model.extra(hidden, attention_mask=mask, position_embeddings=decoder.rotary_emb(hidden, positions))


class ExtraAfter(LlamaForCausalLM):
    def forward(self, input_ids, attention_mask=None, **kwargs):
        hidden = self.model(input_ids, attention_mask).last_hidden_state
        return {"logits": self.lm_head(one_more_layer(self, self.model, hidden, attention_mask))}


class ExtraBefore(LlamaModel):
    def forward(self, input_ids, attention_mask=None, use_cache=None):
        hidden = one_more_layer(self, self, self.embed_tokens(input_ids), attention_mask)
        return super().forward(inputs_embeds=hidden, attention_mask=attention_mask, use_cache=use_cache)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("cls", [ExtraAfter, ExtraBefore])
def test_a_layer_outside_the_tower_gets_the_real_mask(tokens, exact, cls, implementation):
    stock = example_model("llama")
    stock.set_attn_implementation(implementation)
    layer = type(stock.model.layers[0])(stock.config, 2)
    stock = stock if cls is ExtraAfter else stock.model
    stock.__class__, stock.extra = cls, layer
    padded = {"input_ids": tokens(2, 9), "attention_mask": (torch.arange(9) < torch.tensor([[9], [5]])).long()}
    run_ranks(lambda: exact(stock, {"input_ids": tokens()}, padded, strategies=["ring"]), 2)


def test_a_mask_that_is_changed_in_place_is_not_taken_for_the_old_one(tokens):
    class Prefixed(LlamaForCausalLM):
        def forward(self, ids):
            mask = create_causal_mask(self.config, self.model.embed_tokens(ids), None, None)
            mask[..., :4] = True
            return self.model(ids, attention_mask=mask)

    model = example_model("llama")
    model.__class__ = Prefixed
    with pytest.raises(UnsupportedModelError, match="changes its attention mask"):
        spcore.parallelize(model)(tokens())


def attention_with(change):
    def my_attention(module, query, key, value, attention_mask, scaling, **kwargs):
        key, value = (repeat_kv(tensor, module.num_key_value_groups) for tensor in (key, value))
        scores = change(query @ key.mT * scaling)
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
        return (scores.softmax(-1) @ value).transpose(1, 2), None

    return my_attention


@pytest.mark.parametrize(
    "change", [lambda s: s.clamp(-50, 50), lambda s: 30 * torch.tanh(s / 30), lambda s: s.detach() + 0 * s]
)
@pytest.mark.parametrize("name", ["mine", "sdpa"])
def test_an_attention_function_that_is_not_plain_is_refused(tokens, name, change):
    def main():
        model = spcore.parallelize(example_model("llama"))
        AttentionInterface.register(name, attention_with(change))
        model.set_attn_implementation(name)
        with pytest.raises(UnsupportedModelError, match=f'my_attention .attn_implementation="{name}". is not plain'):
            model(tokens())
        model.set_attn_implementation("eager")
        model(tokens())

    run_ranks(main, 2)


def test_a_plain_attention_function_works_with_one_warning(tokens, caplog):
    def main():
        AttentionInterface.register("wrapped", lambda *args, **kwargs: sdpa_attention_forward(*args, **kwargs))
        AttentionMaskInterface.register("wrapped", sdpa_mask)
        AttentionInterface.register("by_hand", attention_with(lambda scores: scores))
        for name in ("wrapped", "by_hand"):
            caplog.clear()
            stock = example_model("llama")
            stock.set_attn_implementation(name)
            model = spcore.parallelize(copy.deepcopy(stock))
            for _ in range(2):
                assert_same_step(run_step(model, labelled(tokens())), run_step(stock, labelled(tokens())))
            (record,) = (record for record in caplog.records if "attention_replaced" in record.message)
            assert name in record.message and "not called" in record.message

    run_ranks(main, 2)


def test_a_plugins_patch_of_eager_attention_is_not_taken_for_the_users(tokens, caplog):
    class Plugin:
        @spcore.hookimpl
        def spcore_patch(self, tower):
            target = "transformers.models.llama.modeling_llama.eager_attention_forward"
            return [spcore.Patch(target, lambda original, *args, **kwargs: original(*args, **kwargs))]

    model = example_model("llama")
    model.set_attn_implementation("eager")
    spcore.register_plugin(Plugin(), "eager")
    try:
        spcore.parallelize(model)(tokens())
    finally:
        spcore.unregister_plugin("eager")
    assert "attention_replaced" not in caplog.text


def decoded(model, ids, steps=4, **first):
    output, logits = model(ids, **first), []
    for _ in range(steps):
        logits.append(output.logits[:, -1])
        output = model(logits[-1].argmax(-1, keepdim=True), past_key_values=output.past_key_values)
    return torch.stack(logits).detach()


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["llama", "mpt", "qwen2_vl", "idefics3", "gpt_neox", "gpt_neox_japanese"])
def test_a_decoding_loop_without_use_cache(tokens, model_type):
    stock = example_model(model_type).eval()
    stock.config.get_text_config().use_cache = True
    ids = tokens(2, 11) % 50 + 3

    def main():
        model = spcore.parallelize(copy.deepcopy(stock))
        torch.testing.assert_close(decoded(model, ids), decoded(stock, ids), atol=1e-4, rtol=1e-4)
        assert list(model(ids).keys()) == list(stock(ids).keys())

    run_ranks(main, 2)


def test_calls_with_labels_or_packing_build_no_cache_and_say_so_if_it_is_used(tokens):
    def main():
        stock, ids = example_model("llama"), tokens()
        model = spcore.parallelize(copy.deepcopy(stock), keep_logits=True)
        for reason, given in {
            "labels": {"labels": ids},
            "packed": {"position_ids": torch.arange(16)[None] % 8},
        }.items():
            before = model(ids, **given, use_cache=False), spcore.explain(model).sent_bytes
            model(ids, **given, use_cache=False)
            cheap = spcore.explain(model).sent_bytes - before[1]
            assert len(model(ids, **given, return_dict=False)) == len(before[0])
            assert spcore.explain(model).sent_bytes - before[1] == 2 * cheap
            with pytest.raises(SpcoreError, match=f"{reason}.*use_cache=True"):
                decoded(model, ids, **given)
        torch.testing.assert_close(decoded(model, ids, labels=ids, use_cache=True), decoded(stock, ids))
        model.config.use_cache = False
        assert model(ids).past_key_values is None

    run_ranks(main, 2)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["llama", "qwen2_vl"])
def test_the_withheld_cache_survives_wrappers_that_rebuild_the_output(tokens, model_type):
    operations = pytest.importorskip("accelerate.utils.operations")

    def main():
        stock, batch = example_model(model_type), labelled(tokens() % 50 + 3)
        stock.config.get_text_config().use_cache = True
        model = spcore.parallelize(copy.deepcopy(stock), keep_logits=True)
        in_float32 = operations.convert_outputs_to_fp32(model)
        in_ddp = DistributedDataParallel(model, find_unused_parameters=True)
        for wrapped in (model, in_float32, in_ddp):
            output, expected = wrapped(**batch), stock(**batch, use_cache=False)
            assert list(output) == list(expected) and isinstance(output, type(expected))
            copied = pickle.loads(pickle.dumps(output))
            for cache in (output.past_key_values, output.get("past_key_values"), copied.past_key_values):
                with pytest.raises(SpcoreError, match=r"labels.*use_cache=True"):
                    model(batch["input_ids"][:, :1], past_key_values=cache)

    run_ranks(main, 2)


def test_a_mixer_that_keeps_nothing_cannot_continue(tokens):
    def running_mean(original, module, hidden_states, **kwargs):
        shard = spcore.current_shard()
        whole = (
            shard.gather(hidden_states).cumsum(1)
            / torch.arange(1, shard.forward.shape[1] + 1)[-shard.layout.total :, None]
        )
        return shard.split(whole), None

    class Plugin:
        @spcore.hookimpl
        def spcore_patch(self, tower):
            return [spcore.Patch("transformers.models.llama.modeling_llama.LlamaAttention.forward", running_mean)]

    def main():
        spcore.register_plugin(Plugin(), name="forgetful")
        model = spcore.parallelize(example_model("llama").eval())
        with pytest.raises(UnsupportedModelError, match=r"LlamaAttention.*shard\.cache.*use_cache=False"):
            model.generate(tokens(), max_new_tokens=3)
        assert model.generate(tokens(), max_new_tokens=3, min_new_tokens=3, use_cache=False).shape == (1, 19)

    run_ranks(main, 2)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_an_empty_dynamic_cache_is_filled_by_a_split_pass_and_stays_ordinary(tokens, model_type):
    stock = example_model(model_type).eval()

    def chat(model, with_config):
        cache, text = DynamicCache(config=stock.config) if with_config else DynamicCache(), tokens(2, 19)
        for _ in range(2):
            text = model.generate(text, past_key_values=cache, max_new_tokens=3, min_new_tokens=3, do_sample=False)
            text = torch.cat([text, tokens(2, 4)], dim=1)
        return text, cache

    def main():
        model = spcore.parallelize(copy.deepcopy(stock))
        for with_config in (True, False):
            (text, cache), (expected_text, expected) = chat(model, with_config), chat(stock, with_config)
            assert torch.equal(text, expected_text) and type(cache) is DynamicCache
            for layer, theirs in zip(cache.layers, expected.layers, strict=True):
                torch.testing.assert_close((layer.keys, layer.values), (theirs.keys, theirs.values))
        plan = spcore.explain(model)
        assert sum(plan.towers[0].tokens) == 38 > 2 * max(plan.towers[0].tokens) and "DynamicCache" in repr(plan)

    run_ranks(main, 3)


def test_a_dynamic_cache_keeps_the_logits_and_whole_tensors_for_a_hook_on_one_rank(tokens):
    @torch.no_grad()
    def main():
        stock, model, ids, seen = example_model("llama"), spcore.parallelize(example_model("llama")), tokens(2, 19), []
        torch.testing.assert_close(model(**labelled(ids), past_key_values=DynamicCache()).logits, stock(ids).logits)
        assert not spcore.explain(model).whole
        if dist.get_rank() == 0:
            model.model.layers[0].register_forward_hook(lambda *args: seen.append(args[2].shape))
        model(ids, past_key_values=DynamicCache())
        assert spcore.explain(model).whole and seen == [(2, 19, 48)] * (dist.get_rank() == 0)

    run_ranks(main, 2, timeout=60)


def test_gradients_flow_through_a_filled_cache(tokens):
    def step(model):
        cache = DynamicCache()
        model(tokens(1, 11), past_key_values=cache)
        return run_step(model, labelled(tokens(1, 5), past_key_values=cache, use_cache=True))

    expected = step(example_model("llama"))
    run_ranks(lambda: assert_same_step(step(spcore.parallelize(example_model("llama"))), expected), 2)


@pytest.mark.parametrize("model_type", ["mpt", "qwen3_5_text", "llama"])
def test_a_4d_mask_has_the_last_word(tokens, exact, model_type):
    """Six tokens, and two continuations of four that both follow them."""
    branch = torch.tensor([0] * 6 + [1] * 4 + [2] * 4)
    visible = ((branch[:, None] == branch) | (branch == 0)).tril()
    mask = torch.zeros(1, 1, 14, 14).masked_fill(~visible, torch.finfo(torch.float32).min)
    positions = torch.tensor([[*range(10), *range(6, 10)]])
    batch = labelled(tokens(1, 14), attention_mask=mask, position_ids=positions)
    run_ranks(lambda: exact(example_model(model_type), batch, strategies=["ring"]), 2)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen3_next"])
def test_positions_that_skip_or_go_back_on_purpose(tokens, model_type):
    stock, ids = example_model(model_type), tokens(1, 12)
    skipping = torch.tensor([[0, 1, 2, 3, 40, 41, 42, 43, 43, 44, 90, 91]])
    going_back = torch.arange(12)[None] % 5

    def main():
        for positions, packing in ((skipping, True), (skipping, False), (going_back, False)):
            model = spcore.parallelize(copy.deepcopy(stock), packing=packing)
            # With its default cache, the stock model looks for no documents.
            expected = run_step(stock, labelled(ids, position_ids=positions, use_cache=None))
            for use_cache in (None,) if packing else (None, False):
                assert_same_step(run_step(model, labelled(ids, position_ids=positions, use_cache=use_cache)), expected)

    run_ranks(main, 2)


def test_stop_strings_with_a_tokenizer(tokens):
    tokenizers = pytest.importorskip("tokenizers")
    vocabulary = {chr(33 + index): index for index in range(128)}
    words = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    words.decoder = tokenizers.decoders.Fuse()
    tokenizer, stock = transformers.PreTrainedTokenizerFast(tokenizer_object=words), example_model("llama").eval()
    stop = tokenizer.decode(stock.generate(tokens(), max_new_tokens=3)[0, -1:])
    settings = {"max_new_tokens": 9, "stop_strings": [stop], "tokenizer": tokenizer}
    expected = stock.generate(tokens(), **settings)
    assert expected.shape[1] <= 19
    for actual in run_ranks(lambda: spcore.parallelize(stock).generate(tokens(), **settings), 2):
        assert torch.equal(actual, expected)


@pytest.mark.parametrize("use_cache", [None, False])
def test_outputs_keep_their_order(tokens, use_cache):
    def keys(model):
        return list(model(tokens(), output_hidden_states=True, output_router_logits=True, use_cache=use_cache))

    stock = example_model("mixtral").model
    assert run_ranks(lambda: keys(spcore.parallelize(stock)), 2) == [keys(stock)] * 2
