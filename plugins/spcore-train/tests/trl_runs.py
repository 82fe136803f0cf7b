"""Tiny runs of TRL's trainers, stock or split, and their comparison."""

import importlib
import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import datasets
import numpy as np
import peft
import pytest
import tokenizers
import torch
import transformers
import trl
from PIL import Image
from spcore_train import SequenceParallelMixin
from stacks import whole_weights

from spcore.testing import example_model, run_ranks

CHAT = (
    "{% for message in messages %}{{ 'w3 ' if message.role == 'user' else 'w4 ' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }} {% endfor %}{% endif %} w2 {% endfor %}"
    "{% if add_generation_prompt %}w4 {% endif %}"
)
ENDS = [2, *range(100, 120)]  # many tokens end a completion, so that the completions' lengths differ


def tokenizer(image_token=None):
    vocabulary = {"<image>" if number == image_token else f"w{number}": number for number in range(128)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="w1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    extra = {} if image_token is None else {"image_token": "<image>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="w0",
        bos_token="w1",
        eos_token="w2",
        chat_template=CHAT,
        extra_special_tokens=extra,
    )


def byte_tokenizer(template=CHAT):
    """It has 258 tokens."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|pad|>", chat_template=template
    )


def processor(config):
    vision = config.vision_config
    side = {"height": vision.image_size, "width": vision.image_size}
    return transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size=side, crop_size=side),
        tokenizer(config.image_token_id),
        patch_size=vision.patch_size,
        vision_feature_select_strategy=config.vision_feature_select_strategy,
        num_additional_image_tokens=1,
        chat_template=CHAT,
    )


def texts(seed, count=48):
    rng = np.random.default_rng(seed)
    return ["".join(f"w{word} " for word in rng.integers(5, 100, rng.integers(2, 12))) for _ in range(count)]


def dataset(name, images=False):
    prompts, first, second = texts(1), texts(2), texts(3)
    turns = [[{"role": "user", "content": prompt}] for prompt in prompts]
    if images:
        pixels = np.random.default_rng(0).integers(0, 256, (len(turns), 8, 8, 3), dtype=np.uint8)
        columns = {"prompt": turns, "image": [Image.fromarray(each) for each in pixels]}
    elif name in ("GKD", "GOLD", "IWOPD"):
        answers = [[{"role": "assistant", "content": answer}] for answer in first]
        columns = {"messages": [turn + answer for turn, answer in zip(turns, answers, strict=True)]}
    elif name == "SDFT":
        columns = {"prompt": prompts, "privileged_context": first}
    elif name == "SFT":
        columns = {"text": prompts}
    elif name == "KTO":
        columns = {"prompt": prompts, "completion": first, "label": [len(text) % 3 > 0 for text in first]}
    elif name in ("DPO", "Reward", "CPO", "ORPO"):
        columns = {"prompt": prompts, "chosen": first, "rejected": second}
    else:
        columns = {"prompt": prompts}
    return datasets.Dataset.from_dict(columns)


def save_models(folder, model_type="llama", words=None):
    """TRL loads a reference model from where the policy came from."""
    for seed, name in enumerate(("policy", "teacher")):
        model = example_model(model_type, seed=seed, **({} if words is None else {"vocab_size": len(words)}))
        model.generation_config.eos_token_id = ENDS
        model.save_pretrained(folder / name)
        (words or tokenizer()).save_pretrained(folder / name)
    torch.manual_seed(0)  # nearly equal rewards, which some draws give, magnify rounding in the advantages
    scorer = transformers.AutoModelForSequenceClassification.from_config(example_model("llama", num_labels=1).config)
    scorer.save_pretrained(folder / "scorer")
    tokenizer().save_pretrained(folder / "scorer")


def classes(name):
    """A trainer and its config."""
    folder = {"OnlineDPO": "online_dpo", "IWOPD": "iw_opd"}.get(name, name.lower())
    home = trl if hasattr(trl, f"{name}Trainer") else importlib.import_module(f"trl.experimental.{folder}")
    return getattr(home, f"{name}Trainer"), getattr(home, f"{name}Config")


_SAMPLING = {"num_generations": 4, "max_completion_length": 5, "beta": 0.1}
_DEFAULTS = {
    "GRPO": _SAMPLING,
    "GMPO": _SAMPLING,
    "RLOO": _SAMPLING,
    "Distillation": {"max_completion_length": 5, "beta": 0.3},
    "GKD": {"max_new_tokens": 5, "lmbda": 0.5, "max_length": 32},
    "GOLD": {"max_completion_length": 5, "max_length": 128},
    "IWOPD": {"max_completion_length": 5, "max_length": 32},
    "SDFT": {"num_generations": 2, "max_completion_length": 5},
    "SDPO": {"num_generations": 2, "max_completion_length": 5},
    "OnlineDPO": {"max_new_tokens": 5, "max_length": 32, "eval_strategy": "no"},  # stock cannot evaluate
}


class Result(NamedTuple):
    history: list
    weights: list
    rollouts: list
    rewarded: list  # the prompts that this rank's reward function was given
    tokens: dict  # for each model, the tokens that its first layer got on this rank


@dataclass
class Run:
    """A few steps of one of TRL's trainers. `size` 0 is the stock trainer."""

    folder: Path
    name: str
    config: dict = field(default_factory=dict)
    lora: bool = False
    images: bool = False
    reward_model: bool = False
    arguments: dict = field(default_factory=dict)
    rewarded: list = field(default_factory=list)

    def reward(self, prompts, completion_ids, **_):
        self.rewarded += prompts
        return [sum(ids) % 7 + random.random() + float(torch.rand(())) for ids in completion_ids]

    def trainer(self, size):
        trainer_class, config_class = classes(self.name)
        config = {
            "output_dir": str(self.folder / f"run-{size}"),
            "use_cpu": True,
            "bf16": False,
            "per_device_train_batch_size": 2,
            "per_device_eval_batch_size": 4,
            "gradient_accumulation_steps": 2,
            "max_steps": 3,
            "logging_steps": 1,
            "eval_strategy": "steps",
            "eval_steps": 3,
            "save_strategy": "no",
            "report_to": [],
            "disable_tqdm": True,
            **_DEFAULTS.get(self.name, {}),
            **self.config,
        }
        args = config_class(**config)
        data = dataset(self.name, self.images)
        model = self.load("scorer" if self.name == "Reward" else "policy")
        arguments = {
            "train_dataset": data,
            "eval_dataset": data.select(range(2 if "num_generations" in config else 7)),
            "processing_class": processor(model.config) if self.images else tokenizer(),
        }
        if self.name in ("Distillation", "GKD", "GOLD", "IWOPD"):
            arguments["teacher_model"] = self.load("teacher")
        if self.name == "DPO":  # with a copy of the policy, the first rewards would be ties
            arguments["ref_model"] = self.load("teacher")
        if self.name in ("GRPO", "GMPO", "RLOO", "OnlineDPO", "SDPO"):
            arguments["reward_funcs"] = [self.reward, *([self.load("scorer")] if self.reward_model else [])]
        if self.lora:
            torch.manual_seed(0)
            arguments["peft_config"] = peft.LoraConfig(
                r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False
            )
        if size:
            trainer_class = type(trainer_class.__name__, (SequenceParallelMixin, trainer_class), {})
            arguments["sequence_parallel_size"] = size
        return trainer_class(model=model, args=args, **{**arguments, **self.arguments})

    def load(self, name):
        config = transformers.AutoConfig.from_pretrained(self.folder / name)
        return getattr(transformers, config.architectures[0]).from_pretrained(self.folder / name)

    def __call__(self, size, resume=None):
        """On a rank."""
        rollouts, generate = [], transformers.GenerationMixin.generate

        def recording(*args, **kwargs):
            output = generate(*args, **kwargs)
            rollouts.append(getattr(output, "sequences", output).tolist())
            return output

        transformers.GenerationMixin.generate = recording
        trainer = self.trainer(size)
        # Adam would hide a wrong scale of the gradient. FSDP2 cannot resume an optimiser that has no state.
        trainer.optimizer_cls_and_kwargs = (torch.optim.SGD, {"lr": 0.05, "momentum": 0.5})
        tokens = count_tokens(trainer)
        trainer.train(resume_from_checkpoint=resume)
        return Result(trainer.state.log_history, whole_weights(trainer.model), rollouts, self.rewarded, tokens)

    def compare(self, groups, size, launch=run_ranks):
        """Each rank of the split run against the stock rank that its group stands for."""
        classes(self.name)  # imported before the ranks are forked
        expected = launch(self, groups, 0, timeout=200)
        results = launch(self, groups * size, size, timeout=200)
        for rank, actual in enumerate(results):
            reference = expected[rank // size]
            assert actual.rollouts == reference.rollouts
            assert actual.rewarded == (reference.rewarded if rank % size == 0 else [])
            assert_same_history(actual.history, reference.history)
            torch.testing.assert_close(actual.weights, reference.weights, rtol=1e-4, atol=1e-5)
            assert actual.tokens.keys() == reference.tokens.keys()
            assert all(actual.tokens[name] < 0.8 * count for name, count in reference.tokens.items() if count)
        assert any(entry.get("grad_norm", 0) > 0 for entry in expected[0].history)
        return expected, results


def count_tokens(trainer):
    models = [trainer.model, getattr(trainer, "ref_model", None), getattr(trainer, "teacher_model", None)]
    models += [*getattr(trainer, "teacher_models", {}).values(), *getattr(trainer, "reward_funcs", [])]
    counts = {}
    for number, model in enumerate(models):
        if isinstance(model, torch.nn.Module):
            norm = next(module for name, module in model.named_modules() if name.endswith("input_layernorm"))
            counts[number] = 0

            def add(module, args, number=number):
                tokens = args[0].shape[:-1].numel()
                counts[number] += tokens if tokens > 8 else 0  # every rank runs a whole decoding step

            norm.register_forward_pre_hook(add)
    return counts


def assert_same_history(actual, expected):
    assert len(actual) == len(expected) > 1
    for logged, reference in zip(actual, expected, strict=True):
        assert logged.keys() == reference.keys()
        names = [name for name in reference if "time" not in name and "second" not in name]
        wanted = pytest.approx({name: reference[name] for name in names}, rel=1e-4, abs=1e-5, nan_ok=True)
        assert {name: logged[name] for name in names} == wanted
