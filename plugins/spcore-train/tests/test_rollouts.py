"""The user's code in a rollout runs once a group, and a vLLM server is asked once for each prompt."""

import asyncio
import json
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import datasets
import pytest
import torch
import torch.distributed as dist
import transformers
import trl
from accelerate.utils import gather_object
from stacks import STACKS
from trl.chat_template_utils import qwen2_5_chat_template
from trl.generation import vllm_client, vllm_generation
from trl.trainer import distillation_trainer
from trl_runs import Run, assert_same_history, byte_tokenizer, save_models

import spcore
from spcore.testing import example_model, run_ranks

SHORT = {"max_steps": 2, "eval_strategy": "no"}
pytestmark = pytest.mark.slow


def test_coroutines_logs_gathers_and_calls_of_the_policy(tmp_path):
    save_models(tmp_path)
    run, trainers = Run(tmp_path, "GRPO", SHORT), []

    async def late(prompts, log_metric, **_):
        await asyncio.sleep(0.02)
        log_metric("prompts", len("".join(prompts)))
        return [len(prompt) + random.random() for prompt in prompts]

    async def early(completions, **_):
        return [len(text) or None for text in completions]

    def self_judged(completion_ids, log_extra, trainer_state, **_):
        log_extra("first", [ids[0] for ids in completion_ids])
        trainers[0].accelerator.wait_for_everyone()
        longest = max(gather_object([len(ids) for ids in completion_ids]))
        with torch.no_grad():
            return [trainers[0].model(torch.tensor([ids])).logits.std() * longest for ids in completion_ids]

    def trainer(size):
        made = Run.trainer(run, size)
        trainers.append(made)
        return made

    run.trainer = trainer
    run.arguments = {"reward_funcs": [late, early, self_judged, run.reward]}
    expected, _ = run.compare(2, 2)
    assert "prompts" in expected[0].history[0]


def test_a_failing_reward_raises_on_all_ranks_and_leaves_the_trainer_usable(tmp_path, sharding):
    save_models(tmp_path)
    faults = ["raise", "length", "policy"]

    def main():
        def reward(prompts, completion_ids, **_):
            fault = faults[0] if faults else None
            if fault == "raise":
                raise KeyError("no answer")
            if fault == "policy":
                trainer.model(torch.tensor(completion_ids[:1]))
            return [1.0] if fault == "length" else [len(ids) for ids in completion_ids]

        config = {**SHORT, **STACKS["fsdp"]}
        trainer = Run(tmp_path, "GRPO", config, arguments={"reward_funcs": reward}).trainer(2)
        first = KeyError if dist.get_rank() == 0 else spcore.SpcoreError
        for error, text in ((first, "no answer"), (ValueError, "1 rewards"), (spcore.SpcoreError, "are sharded")):
            with pytest.raises(error, match=text):
                trainer.train()
            faults.pop(0)
        return trainer.train().global_step

    assert run_ranks(main, 2, timeout=120) == [2, 2]


def test_tools_and_environments(tmp_path):
    example_model("llama", vocab_size=258, max_position_embeddings=4096).save_pretrained(tmp_path / "policy")
    words = byte_tokenizer(qwen2_5_chat_template)
    run = Run(tmp_path, "GRPO", {**SHORT, "max_steps": 1, "max_completion_length": 400, "num_generations": 2})

    class Dice:
        def reset(self, **_):
            run.rewarded.append("reset")
            self.total = 0
            return f" Seed {random.randrange(100)}."

        def roll(self) -> int:
            """Roll once."""
            run.rewarded.append("roll")
            self.total += random.randrange(6)
            return self.total

        def get_reward(self):
            return self.total

    async def fetch() -> str:
        """Fetch a page."""
        run.rewarded.append("fetch")
        raise OSError(f"code {random.randrange(100)}")

    def trainer(size):
        made = Run.trainer(run, size)
        made.generation_config.max_new_tokens = 3
        calls = "".join(
            f'<tool_call>\n{{"name": "{name}", "arguments": {{}}}}\n</tool_call>' for name in ("roll", "fetch")
        )
        generate = made._generate_single_turn

        def call_tools_first(prompt_ids, *args, **kwargs):
            if "</tool_response>" in words.decode(prompt_ids[0]):
                return generate(prompt_ids, *args, **kwargs)
            return [words.encode(calls + words.eos_token) for _ in prompt_ids], None, None

        made._generate_single_turn = call_tools_first
        return made

    run.trainer = trainer
    run.arguments = {
        "train_dataset": datasets.Dataset.from_dict({"prompt": [[{"role": "user", "content": "Play."}]] * 4}),
        "processing_class": words,
        "tools": [fetch],
        "environment_factory": Dice,
        "reward_funcs": None,
    }
    expected, _ = run.compare(1, 2)
    assert sorted(expected[0].rewarded) == ["fetch"] * 4 + ["reset"] * 4 + ["roll"] * 4


def test_a_rollout_function_generates_with_the_split_model(tmp_path):
    save_models(tmp_path)

    def rollout(prompts, trainer):
        batch = trainer.processing_class(prompts, return_tensors="pt", padding=True, padding_side="left")
        answers = trainer.model.generate(**batch, max_new_tokens=3, do_sample=True)[:, -3:].tolist()
        return {
            "prompt_ids": trainer.processing_class(prompts)["input_ids"],
            "completion_ids": answers,
            "logprobs": None,
        }

    config = {**SHORT, "gradient_checkpointing": False}
    Run(tmp_path, "GRPO", config, arguments={"rollout_func": rollout}).compare(1, 2)


def test_trls_callback_logs_the_completions_that_stock_does(tmp_path):
    save_models(tmp_path)
    run = Run(tmp_path, "DPO", {"max_steps": 1, "eval_steps": 1})

    def main(size):
        trainer = run.trainer(size)
        callback = trl.LogCompletionsCallback(trainer, transformers.GenerationConfig(max_new_tokens=3), num_prompts=3)
        trainer.add_callback(callback)
        trainer.train()
        return callback.table

    expected = run_ranks(main, 2, 0)[0]
    assert run_ranks(main, 4, 2)[0] == expected and len(expected) >= 3


def test_a_teachers_server_is_asked_by_one_rank(tmp_path, server):
    save_models(tmp_path)
    config = {"use_teacher_server": True, "teacher_model_server_url": f"http://127.0.0.1:{server.server_port}"}
    run = Run(tmp_path, "IWOPD", config, arguments={"teacher_model": None})

    def main():
        vllm_client.is_vllm_available = lambda: True
        vllm_client.VLLMClient.get_sequence_logprobs = lambda client: f"asked by {dist.get_rank()}"
        return run.trainer(2).teacher_client.get_sequence_logprobs()

    assert run_ranks(main, 2) == ["asked by 0"] * 2


class Server(BaseHTTPRequestHandler):
    """Answers TRL's client as a vLLM server would, with tokens that follow from the prompt."""

    def do_GET(self):
        config = {"model_config": {"logprobs_mode": "processed_logprobs", "return_sampling_mask": False}}
        self.answer({"data": [{"id": "policy"}], "vllm_config": config})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])) or "{}")
        self.server.asked += request.get("prompt", [])
        choices = []
        for prompt in request.get("prompt", []):
            for number in range(request["n"]):
                tokens = [(sum(prompt) + 7 * number * step) % 90 + 5 for step in range(2 + number)]
                names = [f"token_id:{token}" for token in tokens]
                logprobs = {
                    "tokens": names,
                    "token_logprobs": [-4.8] * len(tokens),
                    "top_logprobs": [{name: -4.8} for name in names],
                }
                choices.append({"prompt_token_ids": prompt, "token_ids": tokens, "logprobs": logprobs})
        self.answer({"choices": choices, "success": True})

    def answer(self, body):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Server) as listening:
        listening.asked = []
        threading.Thread(target=listening.serve_forever, daemon=True).start()
        yield listening
        listening.shutdown()


@pytest.mark.parametrize(
    ("name", "stack"),
    [("GRPO", "fsdp"), *(pytest.param(name, "ddp", marks=pytest.mark.full) for name in ("RLOO", "Distillation"))],
)
def test_a_vllm_server_is_asked_once_for_each_prompt(tmp_path, request, monkeypatch, server, name, stack):
    if stack != "ddp":
        request.getfixturevalue("sharding")
    save_models(tmp_path)
    config = {**SHORT, **STACKS.get(stack, {}), "use_vllm": True, "vllm_mode": "server"}
    run = Run(tmp_path, name, {**config, "vllm_server_base_url": f"http://127.0.0.1:{server.server_port}"}, lora=True)

    def send_weights(client, metadata, weights):  # the real transfer needs NCCL
        run.rewarded.append(round(sum(float(weight.sum()) for _, weight in weights), 1))

    for module in (vllm_client, vllm_generation, distillation_trainer):
        monkeypatch.setattr(module, "is_vllm_available", lambda: True)
    monkeypatch.setattr(vllm_client.VLLMClient, "init_communicator", lambda client, device: None)
    monkeypatch.setattr(vllm_client.VLLMClient, "update_named_params", send_weights)

    expected = run_ranks(run, 2, 0, timeout=200)
    asked, server.asked = server.asked, []
    results = run_ranks(run, 4, 2, timeout=200)
    assert server.asked == asked and len({tuple(prompt) for prompt in asked}) == len(asked) >= 4
    for rank, actual in enumerate(results):
        reference = expected[rank // 2]
        assert actual.rewarded == ([] if rank % 2 else reference.rewarded)
        assert_same_history(actual.history, reference.history)
        torch.testing.assert_close(actual.weights, reference.weights, rtol=1e-4, atol=1e-5)
