import json
import subprocess
import sys

import pytest
import transformers

from spcore.cli.options import MAX_LENGTH
from spcore.cli.plan.command import parse_size
from spcore.cli.plan.search import longest

SHAPE = dict(hidden_size=128, intermediate_size=512, num_attention_heads=4, num_key_value_heads=2, vocab_size=1024)
EXPERTS = dict(moe_intermediate_size=64, n_routed_experts=4, num_experts_per_tok=2, n_group=1, topk_group=1)
LATENT = dict(EXPERTS, num_key_value_heads=4, first_k_dense_replace=1, q_lora_rank=32, kv_lora_rank=16)
LATENT.update(qk_nope_head_dim=32, qk_rope_head_dim=16, v_head_dim=48)
SPARSE = dict(LATENT, index_n_heads=4, index_head_dim=32, index_topk=128, indexer_types=["full", "shared"])
SPARSE.update(mlp_layer_types=["dense", "sparse"])
DELTA = dict(head_dim=32, linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=32)
DELTA.update(linear_value_head_dim=32, layer_types=["linear_attention", "full_attention"])


@pytest.fixture
def folder(tmp_path):
    def save(model_type="llama", **config):
        settings = {**SHAPE, "num_hidden_layers": 2, "pad_token_id": 0, **config}
        transformers.AutoConfig.for_model(model_type, **settings).save_pretrained(tmp_path)
        return tmp_path

    return save


BENCH_SERVER = """
import json, sys
from typer.testing import CliRunner
from spcore.cli import app

for line in sys.stdin:
    result = CliRunner().invoke(app, json.loads(line), catch_exceptions=False)
    print(json.dumps([result.exit_code, result.stdout, result.stderr]), flush=True)
"""


@pytest.fixture(scope="module")
def bench():
    """Runs `spcore bench` in one other process: the gaps in this one's heap would blur the measurement."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", BENCH_SERVER], **pipes) as server:

        def run(*arguments):
            print(json.dumps(["bench", *map(str, arguments), "--json"]), file=server.stdin, flush=True)
            status, printed, errors = json.loads(server.stdout.readline())
            assert status == 0, errors
            return json.loads(printed)

        yield run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "config", "options"),
    [
        ("llama", {}, "--ranks 2 --length 4096 --documents 5 --strategy ring"),
        ("llama", {}, "--ranks 2 --length 8192 --strategy ulysses --checkpointing"),
        ("llama", {}, "--ranks 4 --length 16384 --documents 9 --strategy hybrid"),
        ("llama", {}, "--ranks 2 --length 16384 --documents 16 --strategy auto --checkpointing --tile-mlp"),
        ("gemma2", {"head_dim": 32, "sliding_window": 256}, "--ranks 3 --length 4096 --strategy auto"),
        ("mixtral", {"num_local_experts": 4}, "--ranks 2 --length 4096 --strategy auto"),
        ("deepseek_v3", LATENT, "--ranks 2 --length 4096 --strategy auto"),
        ("glm_moe_dsa", SPARSE, "--ranks 2 --length 4096 --strategy auto"),
        ("qwen3_5_text", DELTA, "--ranks 2 --length 4096 --strategy auto"),
    ],
)
def test_predictions_are_within_fifteen_percent_of_a_real_run(folder, report, bench, model_type, config, options):
    model = folder(model_type, **config)
    predicted = report(f"plan {model} {options} --cpu")
    (real,) = bench(model, *options.split(), "--device=cpu", "--steps=1")["runs"]
    assert predicted["memory_bytes"]["step"] == pytest.approx(real["memory_bytes"], rel=0.15)
    assert predicted["sent_bytes"] == pytest.approx(real["sent_bytes"], rel=0.15)
    assert {kind["strategy"] for kind in predicted["towers"][0]["attention"]} == set(real["chosen"])


def test_latent_attention_is_planned_on_its_latent(folder, report):
    result = report(f"plan {folder('deepseek_v3', **LATENT)} --ranks 2 --length 4096 --strategy ring --cpu")
    assert [kind["latent"] for kind in result["towers"][0]["attention"]] == [True]


@pytest.mark.parametrize("model_type", ["glm_moe_dsa", "deepseek_v32"])
def test_sparse_attention_is_planned(report, model_type):
    short, long = (report(f"plan {model_type} --ranks 2 --length {length}") for length in (256, 512))
    assert long["sent_bytes"] == pytest.approx(2 * short["sent_bytes"], rel=0.05) and short["sent_bytes"]


def test_a_model_that_reads_its_activations_is_refused(refusal, monkeypatch):
    monkeypatch.setattr("transformers.models.llama.modeling_llama.LlamaMLP.forward", lambda _, x: x * x.sum().item())
    assert "reads the values" in refusal("plan llama --length 64")


def test_a_contrastive_model_is_planned_on_its_example(report):
    result = report("plan clip --ranks 2 --length 16 --checkpointing")
    assert {tower["name"] for tower in result["towers"]} == {"text_model", "vision_model"}


def test_offloaded_inputs_leave_the_device(folder, report):
    common = f"plan {folder(num_hidden_layers=4)} --ranks 1 --length 4096"
    kept, moved = report(f"{common} --checkpointing"), report(f"{common} --offload-activations")
    assert (kept["offloaded_bytes"], moved["offloaded_bytes"]) == (0, 4 * 4096 * 128 * 4)
    assert moved["memory_bytes"]["step"] < kept["memory_bytes"]["step"]


def test_the_longest_sequence_fits_and_a_longer_one_does_not(folder, report):
    common = f"plan {folder(num_hidden_layers=1)} --ranks 1"
    found = report(f"{common} --memory 1GiB")["longest"]
    fitting, longer = (report(f"{common} --length {n}")["memory_bytes"]["total"] for n in (found, int(found * 1.03)))
    assert fitting <= 2**30 < longer


def test_the_text_names_the_strategy_the_memory_and_a_budget_that_is_too_small(cli):
    text = cli("plan llama --ranks 2 --length 256 --strategy ring --memory 1KiB").stdout
    for part in ("tiny", "128 on each of 2 ranks", "ring", "busiest rank", "Memory in all", "No sequence fits"):
        assert part in text


@pytest.mark.slow
def test_a_billion_parameters_train_on_512k_tokens_within_80_gb(folder, report):
    sizes = dict(hidden_size=2048, intermediate_size=8192, num_attention_heads=32, num_key_value_heads=8)
    model = folder(**sizes, num_hidden_layers=16, vocab_size=128256, tie_word_embeddings=True, dtype="bfloat16")
    result = report(f"plan {model} --ranks 1 --length 524288 --tile-mlp --offload-activations")
    assert result["memory_bytes"]["total"] < 0.85 * 80e9
    assert result["offloaded_bytes"] == 16 * 524288 * 2048 * 2


@pytest.mark.parametrize(
    "memory", [lambda n: 900 + 3 * n, lambda n: max(5000, 7 * n), lambda n: n * n // 50, lambda n: n // 64 * 640]
)
@pytest.mark.parametrize("start", [4, 1000, 10**7])
def test_the_search_is_precise_and_short(memory, start):
    tried = []
    found = longest(lambda n: tried.append(n) or memory(n), 10**6, start, 4)
    assert memory(found) <= 10**6 < memory(int(found * 1.02) + 1) and len(tried) < 20
    assert longest(memory, -1, start, 4) == 0
    assert MAX_LENGTH / 1.02 <= longest(memory, 10**15, start, 4) <= MAX_LENGTH


def test_sizes():
    assert [parse_size(text) for text in ("80", "80GiB", "80 gb", "0.5M")] == [80 << 30, 80 << 30, 80 * 10**9, 1 << 19]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("llama --memory lots", "80GiB"),
        ("llama --memory 0", "80GiB"),
        ("llama --dtype int4", "bfloat16"),
        ("llama --strategy zigzag", "ulysses"),
        ("llama --ranks 4 --ulysses-size 3", "divide"),
        ("llama --length 8 --documents 7", "fewer"),
        ("vit --memory 1GiB", "language model"),
        ("llama --devices 8", "--memory 80GB"),
        ("llama --devices 8 --memory 80GB --ranks 8", "chooses --ranks"),
        ("llama --devices 6 --memory 80GB --tensor-size 4", "must divide --devices"),
        ("llama --tensor-size 4", "key and value heads"),
        ("llama --expert-size 2", "no plan of expert parallelism"),
        ("mixtral --ranks 3 --expert-size 3", "experts of"),
        ("mixtral --ranks 2 --expert-size 4", "divide the 2 devices"),
        ("llama --video 8", "no images or video"),
        ("vit --batch-size 2", "not a language model"),
        ("qwen3_vl --video 1000 --length 512", "greater --length"),
        ("qwen3_vl --images 1 --documents 2", "--documents"),
        ("qwen3_vl --images 1 --resolution 720p", "640x360"),
        ("qwen3_vl --resolution 64x64", "--images or --video"),
        ("llava --images 1 --resolution 64x64", "Leave out --resolution"),
        ("llama --tflops nan", "not a rate"),
        ("lama", "Did you mean llama"),
    ],
)
def test_bad_input(refusal, options, message):
    assert message in refusal(f"plan {options}")


def test_a_plugin_finds_a_layers_positional_arguments_by_name(report):
    """The first GPT passes its layers the mask by position."""
    assert report("plan openai-gpt --length 64 --ranks 2")
