"""TRL's trainers on groups of ranks, against the stock ones on one rank a group with the same arguments."""

import pytest
import torch
import transformers
from stacks import STACKS, prepare_deepspeed
from trl.experimental.utils import DataCollatorForChatML
from trl_runs import Run, assert_same_history, byte_tokenizer, dataset, save_models, tokenizer

from spcore.testing import run_ranks

GENERATING = ("GRPO", "RLOO", "Distillation", "GKD")
slow, full = pytest.mark.slow, pytest.mark.full


@pytest.fixture
def make_run(request, tmp_path):
    def make(name, stack="ddp", config=(), **options):
        if stack != "ddp":
            request.getfixturevalue("sharding")
        if "zero" in stack:
            prepare_deepspeed()
        words = byte_tokenizer() if name == "GOLD" else None  # it aligns tokens by their bytes
        if words:
            options["arguments"] = {"processing_class": words}
        save_models(tmp_path, "llava" if options.get("images") else "llama", words)
        return Run(tmp_path, name, {**STACKS.get(stack, {}), **dict(config)}, **options)

    return make


# Between them, each trainer meets each stack, LoRA and a full model, and one and two groups.
COVERING = {
    ("GRPO", "ddp", 2, False),
    ("GRPO", "fsdp", 2, True),
    ("GRPO", "zero3", 1, False),
    ("RLOO", "ddp", 1, True),
    ("RLOO", "fsdp", 1, False),
    ("RLOO", "zero2", 2, False),
    ("Distillation", "ddp", 1, True),
    ("Distillation", "fsdp", 2, False),
    ("Distillation", "zero3", 1, False),
    ("GKD", "ddp", 2, False),
    ("GKD", "fsdp", 1, False),
    ("GKD", "zero3", 1, True),
}
MATRIX = [
    (name, stack, groups, lora)
    for name in GENERATING
    for stack in ("ddp", "fsdp", "zero2", "zero3")
    for groups in (1, 2)
    for lora in (False, True)
]


@pytest.mark.parametrize(
    ("name", "stack", "groups", "lora"),
    [pytest.param(*case, marks=slow if case in COVERING else full) for case in MATRIX],
)
def test_trainers_that_generate(make_run, name, stack, groups, lora):
    expected, _ = make_run(name, stack, lora=lora, reward_model=True).compare(groups, 2)
    assert expected[0].rollouts


def test_a_prompts_generations_are_spread_over_groups(make_run):
    config = {"gradient_accumulation_steps": 1, "max_steps": 2, "eval_strategy": "no"}
    _, results = make_run("GRPO", config=config).compare(2, 2)
    first, _, second, _ = (result.rewarded for result in results)
    assert first == second and len(first) == 4 and len(set(first)) == 2


@slow
def test_streamed_prompts(make_run):
    prompts = dataset("GRPO")
    streams = {"train_dataset": prompts.to_iterable_dataset(), "eval_dataset": prompts.take(3).to_iterable_dataset()}
    make_run("GRPO", config={"max_steps": 1, "eval_steps": 1}, arguments=streams).compare(2, 2)


@pytest.mark.parametrize(
    ("name", "config", "options"),
    [
        pytest.param("GRPO", {"generation_batch_size": 12, "num_iterations": 2}, {"images": True}, marks=slow),
        pytest.param("GRPO", {"use_adaptive_entropy": True, "cast_lm_head_to_fp32": True}, {}, marks=full),
        pytest.param("GRPO", {"sync_ref_model": True, "ref_model_sync_steps": 1}, {}, marks=full),
        pytest.param("RLOO", {"steps_per_generation": 4}, {"images": True}, marks=full),
        pytest.param("Distillation", {}, {"images": True, "lora": True}, marks=full),
        pytest.param("GKD", {"seq_kd": True, "gradient_checkpointing": False}, {}, marks=full),
    ],
)
def test_options_on_three_ranks(make_run, name, config, options):
    make_run(name, config=config, **options).compare(1, 3)


@pytest.mark.parametrize(
    "name",
    [
        *(pytest.param(name, marks=slow) for name in ("KTO", "Reward", "GOLD")),
        *(pytest.param(name, marks=full) for name in ("CPO", "ORPO", "GMPO", "OnlineDPO", "IWOPD", "SDFT", "SDPO")),
    ],
)
def test_the_other_trainers(make_run, name):
    make_run(name).compare(2, 2)


@full
@pytest.mark.parametrize("stack", ["fsdp", "zero3"])
@pytest.mark.parametrize("name", ["SFT", "DPO"])
def test_supervised_and_preference_training_with_sharded_weights(make_run, name, stack):
    make_run(name, stack).compare(2, 2)


@pytest.mark.parametrize(
    ("name", "stack"),
    [
        pytest.param(name, stack, marks=slow if (name, stack) in (("GRPO", "ddp"), ("GKD", "fsdp")) else full)
        for name in GENERATING
        for stack in ("ddp", "fsdp", "zero3")
    ],
)
def test_a_run_resumes_onto_the_same_curve(make_run, tmp_path, name, stack):
    config = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "eval_strategy": "no"}
    if name == "GKD":  # or it generates without a cache, which fails in stock once a sharded rank finishes early
        config["gradient_checkpointing"] = False
    run = make_run(name, stack, config)
    expected = run_ranks(run, 4, 2, timeout=200)
    checkpoint = tmp_path / "run-2/checkpoint-2"
    assert {path.name for path in checkpoint.glob("rng_state*")} == {"rng_state_0.pth", "rng_state_1.pth"}
    # Whole weights also resume without spcore, on one rank a group. Stock GKD samples before it has its generators.
    for size in (2, 0) if stack == "ddp" and name != "GKD" else (2,):
        for rank, actual in enumerate(run_ranks(run, 2 * (size or 1), size, str(checkpoint), timeout=200)):
            reference = expected[rank if size else 2 * rank]
            assert actual.rollouts == reference.rollouts[len(reference.rollouts) - len(actual.rollouts) :]
            assert_same_history(actual.history[:-1], reference.history[:-1])
            torch.testing.assert_close(actual.weights, reference.weights, rtol=1e-4, atol=1e-5)


def test_gkd_scores_labelled_padding(make_run):
    words = tokenizer()

    def collate(rows):
        batch = DataCollatorForChatML(words, max_length=32)(rows)
        return {**batch, "labels": batch["input_ids"]}

    config = {"lmbda": 0.0, "max_steps": 1, "eval_strategy": "no"}
    make_run("GKD", config=config, arguments={"data_collator": collate}).compare(1, 2)


def test_gkd_with_a_teacher_that_has_layers_before_its_head(make_run):
    sizes = {"vocab_size": 128, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(**sizes, num_hidden_layers=1, is_decoder=True, initializer_range=0.5)
    teacher = {"teacher_model": transformers.BertLMHeadModel(config)}
    run = make_run("GKD", config={"lmbda": 0.0, "max_steps": 1, "eval_strategy": "no"}, arguments=teacher)

    def main(size):
        return run.trainer(size).train().training_loss

    [expected] = run_ranks(main, 1, 0, timeout=90)
    assert run_ranks(main, 2, 2, timeout=90) == pytest.approx([expected] * 2, rel=1e-4)
