"""Plans of whole jobs: the simulation's shortcuts, the parts of the memory, the time, and recommendations."""

import json
import runpy
import shlex
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import transformers

from spcore.cli.media import Media
from spcore.cli.models import type_source
from spcore.cli.plan.job import Job, Mesh
from spcore.cli.plan.predict import Predictor
from spcore.cli.plan.timing import Hardware
from spcore.cli.workload import Workload
from spcore.testing import run_ranks
from spcore.testing.examples import example_config, find_example

# The published configs' sizes.
EIGHT_B = dict(hidden_size=4096, num_attention_heads=32, num_key_value_heads=8, dtype="bfloat16")
QWEN3_8B = dict(EIGHT_B, model_type="qwen3", intermediate_size=12288, num_hidden_layers=36, vocab_size=151936)
LLAMA_8B = dict(EIGHT_B, model_type="llama", intermediate_size=14336, num_hidden_layers=32, vocab_size=128256)
LLAMA_70B = dict(LLAMA_8B, hidden_size=8192, intermediate_size=28672, num_attention_heads=64, num_hidden_layers=80)
SMALL = dict(LLAMA_8B, hidden_size=512, intermediate_size=2048, num_hidden_layers=6, vocab_size=1024)


@pytest.fixture
def folder(tmp_path):
    def save(config):
        transformers.AutoConfig.for_model(**config).save_pretrained(tmp_path)
        return tmp_path

    return save


def deeper(model_type, times):
    """A plugin's example with its layers repeated."""
    source = type_source(model_type)
    text = source.config.get_text_config()
    settings = {name: value * times for name, value in vars(text).items() if name.endswith("_types") and value}
    settings["num_hidden_layers"] = text.num_hidden_layers * times
    if text is not source.config:
        settings = {"text_config": settings}
        if hasattr(source.config.vision_config, "depth"):
            settings["vision_config"] = {"depth": 8}
    return replace(source, config=example_config(model_type, find_example(model_type), **settings))


def with_and_without_shortcuts(workload, job, length):
    hardware = Hardware.assumed(on_cpu=False, given={})
    predictors = (Predictor(workload, hardware, lambda stage: None, shortcuts=on) for on in (True, False))
    return [predictor.predict(job, length, job.mesh.sequence - 1) for predictor in predictors]


def full(*case):
    return pytest.param(*case, marks=pytest.mark.full)


PAIR = Mesh(sequence=2)
FRAMES = Media(images=2, frames=4, resolution=(32, 32))


@pytest.mark.parametrize(
    ("model_type", "job", "media"),
    [
        ("llama", Job(mesh=PAIR, checkpointing=True, offload_activations=True, strategy="ring"), None),
        ("qwen3_moe", Job(mesh=Mesh(sequence=2, tensor=2, expert=4), checkpointing=True), None),
        ("qwen3_vl", Job(mesh=PAIR, checkpointing=True, gather_outputs=False), FRAMES),
        full("llama", Job(mesh=PAIR, lora_rank=4, tile_mlp=True), None),
        full("gemma2", Job(mesh=Mesh(sequence=3, shard_weights=True)), None),
        full("gpt_oss", Job(mesh=Mesh(sequence=2, expert=2)), None),
        full("deepseek_v3", Job(mesh=PAIR, checkpointing=True), None),
        full("glm_moe_dsa", Job(mesh=PAIR), None),
        full("qwen3_next", Job(mesh=PAIR, checkpointing=True), None),
        full("qwen2_5_vl", Job(mesh=PAIR), FRAMES),
        full("llava", Job(mesh=PAIR), Media(images=3)),
        full("idefics3", Job(mesh=PAIR), Media(frames=3)),
    ],
)
def test_skipping_layers_changes_no_figure(model_type, job, media):
    workload = Workload(deeper(model_type, 4), "float32", media=media)
    short, whole = with_and_without_shortcuts(workload, job, 256)
    assert any(stage.template for stage in short.simulation.stages)
    assert short.memory.total == pytest.approx(whole.memory.total, rel=1e-4)
    assert short.memory.at_most == pytest.approx(whole.memory.at_most, rel=1e-4)
    assert short.seconds.total == pytest.approx(whole.seconds.total, rel=1e-4)
    assert (short.simulation.sent, short.simulation.offloaded) == (whole.simulation.sent, whole.simulation.offloaded)
    assert short.simulation.plan.towers == whole.simulation.plan.towers


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [True, full(False)])
def test_the_start_of_a_recurrence_stands_for_the_whole(checkpointing):
    workload = Workload(type_source("qwen3_next"), "float32")
    short, whole = with_and_without_shortcuts(workload, Job(mesh=PAIR, checkpointing=checkpointing), 3 * 4096)
    assert short.memory.step == pytest.approx(whole.memory.step, rel=0.1)
    assert short.simulation.total("flops") == pytest.approx(whole.simulation.total("flops"), rel=0.05)


def test_the_parts_of_the_memory_add_up_and_follow_the_options(folder, report):
    def memory(options):
        result = report(f"plan {folder(SMALL)} --ranks 2 --length 512 {options}")
        parts = result["memory_bytes"]
        assert parts["total"] == parts["weights"] + parts["optimizer"] + sum(result["at_peak_bytes"].values())
        return parts

    whole, sharded = memory(""), memory("--shard-weights --data-size 2")
    assert whole["weights"] == whole["gradients"] == whole["optimizer"] / 2 == 4 * sharded["weights"]
    assert sharded["gradients"] == sharded["weights"] and sharded["activations"] == whole["activations"]
    master = memory("--shard-weights --data-size 2 --master-weights")
    assert all(master[part] == 2 * sharded[part] for part in ("weights", "gradients", "optimizer"))
    assert memory("--lora 4")["optimizer"] < whole["optimizer"] / 10


def test_the_time_counts_the_models_arithmetic_at_the_given_rate(folder, report):
    length, layers, hidden = 4096, SMALL["num_hidden_layers"], SMALL["hidden_size"]
    estimate = report(f"plan {folder(SMALL)} --ranks 1 --length {length} --tflops 1 --memory-bandwidth 1e9")["estimate"]
    in_matrices = layers * hidden * (2.5 * hidden + 3 * SMALL["intermediate_size"]) + hidden * SMALL["vocab_size"]
    attention = 7 * layers * hidden * length**2  # seven products, over half of all pairs
    assert estimate["step_seconds"] == pytest.approx((6 * in_matrices * length + attention) / 1e12, rel=0.01)
    assert estimate["rates"]["flops"] == 1e12


def test_a_slow_link_counts_only_between_nodes(folder, report):
    def waiting(options):
        return report(f"plan {folder(SMALL)} --ranks 4 --length 1024 {options}")["estimate"]["waiting_seconds"]

    assert (
        waiting("") == waiting("--remote-bandwidth 0.01") < waiting("--remote-bandwidth 0.01 --ranks-per-host 2") / 100
    )


def test_a_recommendation_is_the_plan_of_its_flags(folder, report, cli):
    common = f"{folder(SMALL)} --length 65536 --lora 8"
    text = cli(f"plan {common} --devices 4 --memory 1GiB").stdout
    assert "Estimate, not a measurement" in text and "torchrun --nproc-per-node 4" in text
    flags = text.split("Recommended: ")[1].splitlines()[0]
    assert "--checkpointing" in flags
    again = cli(f"plan {common} {flags}").stdout
    assert again.split("Each rank")[1] in text


def test_short_sequences_are_not_split(folder, report):
    result = report(f"plan {folder(SMALL)} --devices 8 --memory 80GB --length 2048")
    assert result["fits"] and (result["ranks"], result["options"]["data_size"]) == (1, 8)
    assert not result["options"]["checkpointing"]


def test_what_would_fit_does(folder, report):
    common = f"plan {folder(SMALL)} --length 131072"
    result = report(f"{common} --devices 2 --memory 512MiB")
    assert (result["fits"], result["command"]) == (False, None)
    assert report(f"{common} --devices {result['enough_devices']} --memory 512MiB")["fits"]
    assert report(f"{common} --devices 2 --memory {result['memory_bytes']['total'] / 2**20 + 1}MiB")["fits"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "devices", "length", "gigabytes"),
    [(QWEN3_8B, 8, 1 << 20, 45), (LLAMA_8B, 512, 1 << 24, 30), full(LLAMA_70B, 64, 1 << 17, 80)],
    ids=["qwen3-8b", "llama-8b", "llama-70b"],
)
def test_large_jobs_fit(folder, report, config, devices, length, gigabytes):
    result = report(f"plan {folder(config)} --devices {devices} --memory {gigabytes}GB --length {length}")
    assert result["fits"] and result["memory_bytes"]["total"] < gigabytes * 1e9
    assert result["devices"] == devices and f"--max_length {length}" in result["command"]


# Qwen3-VL-8B's widths. A small vocabulary keeps the head's fixed buffers as small a part as in a longer video.
VIDEO_TEXT = dict(QWEN3_8B, model_type="qwen3_vl_text", vocab_size=4096, head_dim=128)
TIED = dict(SMALL, tie_word_embeddings=True)  # only then does the plan of tensor parallelism name the embedding
VIDEO_TOKENS = dict(image_token_id=4092, video_token_id=4093, vision_start_token_id=4094, vision_end_token_id=4095)
VIDEO = dict(VIDEO_TOKENS, model_type="qwen3_vl", text_config=VIDEO_TEXT, vision_config=dict(out_hidden_size=4096))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "batch"),
    [
        (LLAMA_8B, "--length 4194304"),
        (TIED, "--length 524288 --tensor-size 2"),
        (VIDEO, "--length 131072 --video 1280"),
    ],
    ids=["text", "divided embedding", "video"],
)
def test_more_ranks_keep_lowering_the_peak(folder, report, config, batch):
    command = f"plan {folder(config)} {batch} --dtype bfloat16 --checkpointing --strategy ring"
    on_64, on_128 = (report(f"{command} --ranks {ranks}")["memory_bytes"]["activations"] for ranks in (64, 128))
    assert on_64 >= 1.8 * on_128


def run_as_python_would(words):
    is_module = words[0] == "-m"
    sys.argv = words[is_module:]
    (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        pytest.param("llama", "--devices 2 --tile-mlp --offload-activations", marks=pytest.mark.slow),
        full("llama", "--devices 4 --tensor-size 2 --cpu"),
        full("llama", "--devices 2 --lora 4 --dtype bfloat16 --master-weights"),
        full("qwen3_moe", "--devices 2 --dtype bfloat16 --master-weights --cpu"),
        full("qwen3_moe", "--devices 2 --lora 4 --cpu"),
        full("llama", "--devices 1 --cpu --documents 2"),
    ],
)
def test_the_printed_command_trains(tmp_path, monkeypatch, report, model_type, options):
    accelerate = pytest.importorskip("accelerate")
    pytest.importorskip("trl.trainer.sft_trainer")  # once, for all the forked ranks
    if "--cpu" not in options:  # accelerate shards only on accelerators, so it is told that the ranks are such
        backend = ("gloo", accelerate.DistributedType.MULTI_GPU)
        monkeypatch.setattr(accelerate.PartialState, "_prepare_backend", lambda *args: backend)
        monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "cpu")
        monkeypatch.setattr("transformers.training_args.is_torch_bf16_gpu_available", lambda: True)
    monkeypatch.chdir(Path(__file__).parents[2])
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    config = example_config(model_type, find_example(model_type), vocab_size=len(tokenizer))
    model, data, output = tmp_path / "my model", tmp_path / "data", tmp_path / "output"
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(model)
    tokenizer.save_pretrained(model)
    data.mkdir()
    (data / "train.jsonl").write_text(2 * (json.dumps({"text": "Some words to learn. " * 8}) + "\n"))

    plan = report(f"plan '{model}' --memory 80GB --length 16384 {options}")
    filled = {"DATASET": str(data), "OUTPUT": str(output)}
    words = [filled.get(word, word) for word in shlex.split(plan["command"].replace("\\\n", ""))]
    assert words[:3] == ["torchrun", "--nproc-per-node", str(plan["devices"])]
    run_ranks(run_as_python_would, plan["devices"], [*words[3:], "--max_steps", "1"], timeout=200)
    assert list(output.glob("checkpoint-1/trainer_state.json"))
