import copy

import pytest
import torch
import torch.distributed as dist

import spcore
from spcore.testing import assert_same_step, example_model, run_ranks

peft = pytest.importorskip("peft")


def adapted(model, seed=0, **options):
    torch.manual_seed(seed)
    options = {"target_modules": ["q_proj", "v_proj", "down_proj", "lm_head"], **options}
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options))


def test_lora_before_or_after(kit):
    def rank():
        for options in ({}, {"use_dora": True}, {"target_modules": ["k_proj"], "modules_to_save": ["lm_head", "norm"]}):
            expected = kit.expected(adapted(example_model("llama"), **options))
            kit.check(spcore.parallelize(adapted(example_model("llama"), **options)), expected)
            model = adapted(spcore.parallelize(example_model("llama")), **options)
            model.gradient_checkpointing_enable()
            kit.check(model, expected)

        with pytest.raises(spcore.RankMismatchError, match=r"lora_A.*same seed"):
            kit.loss(adapted(spcore.parallelize(example_model("llama")), seed=dist.get_rank()))

    run_ranks(rank, 2)


def test_adapters_save_load_disable_and_merge(kit, tmp_path):
    def rank():
        model = adapted(spcore.parallelize(example_model("llama")))
        assert_same_step(kit.train(model, steps=2), kit.train(adapted(example_model("llama")), steps=2))
        model.save_pretrained(tmp_path / str(dist.get_rank()), save_embedding_layers=False)
        dist.barrier()
        expected = kit.loss(peft.PeftModel.from_pretrained(example_model("llama"), tmp_path / "0"))
        loaded = peft.PeftModel.from_pretrained(spcore.parallelize(example_model("llama")), tmp_path / "1")
        with model.disable_adapter():
            torch.testing.assert_close(kit.loss(model), kit.loss(example_model("llama")))
        for each in (model, loaded):
            torch.testing.assert_close(kit.loss(each), expected)
        torch.testing.assert_close(kit.loss(model.merge_and_unload()), expected)

    run_ranks(rank, 2)


@pytest.mark.slow
def test_a_lora_head_whose_parts_are_sharded_separately(kit):
    stock = adapted(example_model("llama"))

    def rank():
        mesh, expected = kit.mesh(2, 2), kit.expected(stock)
        model = adapted(spcore.parallelize(example_model("llama"), mesh["sp"]))
        head = model.get_output_embeddings()
        kit.shard(model, kit.world(), head.lora_A.default, head.lora_B.default, head)
        kit.check(model, expected, mesh)
        kit.check(model, expected, mesh)

    run_ranks(rank, 4, timeout=90)


def test_prompt_tuning(kit):
    def rank():
        torch.manual_seed(0)
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        stock = peft.get_peft_model(example_model("llama"), config)
        expected = kit.expected(stock)
        kit.check(spcore.parallelize(copy.deepcopy(stock)), expected)
        spcore.parallelize(stock.get_base_model())
        kit.check(stock, expected)
        with pytest.raises(spcore.SpcoreError, match="prompt tuning"):
            spcore.token_logprobs(stock, input_ids=kit.batch()["input_ids"])

    run_ranks(rank, 2)


@pytest.mark.parametrize("method", ["LoraConfig", "PromptTuningConfig", "PrefixTuningConfig"])
def test_generation(kit, method):
    def rank():
        torch.manual_seed(0)
        options = {"init_lora_weights": False} if method == "LoraConfig" else {"num_virtual_tokens": 3}
        stock = peft.get_peft_model(example_model("llama"), getattr(peft, method)(task_type="CAUSAL_LM", **options))
        model = spcore.parallelize(copy.deepcopy(stock))
        assert_same_step(kit.generate(model), kit.generate(stock))

    run_ranks(rank, 2)
