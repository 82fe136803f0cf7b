"""Each script's losses and saved model must be those of one stock process."""

import copy
import json
import re
import runpy
import sys
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint.state_dict
import torch.distributed.fsdp
import torch.nn.functional as F
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from spcore.testing import example_model, run_ranks

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
TOKENS = torch.randint(3, 128, (100,), generator=torch.Generator().manual_seed(0))
RATE = 1e-3


def words(tokens):
    return " ".join(f"w{token}" for token in tokens.tolist())


@pytest.fixture
def stock(tmp_path):
    backend = Tokenizer(models.WordLevel({f"w{number}": number for number in range(128)}, "w0"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path / "tiny")
    model = example_model("llama", tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "tiny")
    transformers.AutoTokenizer.from_pretrained(tmp_path / "tiny")  # its imports, once for all ranks
    (tmp_path / "data").write_text(words(TOKENS))
    return model


def run(script, ranks, folder, *options):
    """On forked ranks, which have their process group already."""
    arguments = [str(folder / name) for name in ("tiny", "data", "tuned")]

    def rank():
        sys.argv = [script, *arguments, "--learning-rate", str(RATE), *options]
        dist.destroy_process_group = lambda *args: None
        torch.accelerator.current_accelerator = lambda check_available=False: None
        with redirect_stdout(StringIO()) as printed:
            runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return printed.getvalue()

    return run_ranks(rank, ranks)[0]


def check(printed, folder, stock, objective, batches, clip=1.0):
    optimizer, losses = torch.optim.AdamW(stock.parameters(), lr=RATE), []
    for batch in batches:
        loss = objective(stock, batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(stock.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert [float(loss) for loss in re.findall(r"loss (\S+)", printed)] == pytest.approx(losses, rel=1e-4)
    tuned = transformers.AutoModelForCausalLM.from_pretrained(folder / "tuned")
    assert tuned.config.architectures == ["LlamaForCausalLM"]
    assert objective(tuned, batches[0]).item() == pytest.approx(objective(stock, batches[0]).item(), rel=1e-4)


def language_loss(model, tokens):
    return model(tokens, labels=tokens).loss


def test_finetune(stock, tmp_path):
    printed = run("finetune.py", 2, tmp_path, "--length", "37")
    check(printed, tmp_path, stock, language_loss, TOKENS[None].split(37, dim=1))


@pytest.mark.slow
@pytest.mark.full  # the other examples start under torchrun in the same way
def test_finetune_under_torchrun(stock, tmp_path, torchrun):
    paths = (tmp_path / name for name in ("tiny", "data", "tuned"))
    printed = torchrun("finetune.py", *paths, "--length", 37, "--learning-rate", RATE)
    check(printed, tmp_path, stock, language_loss, TOKENS[None].split(37, dim=1))


@pytest.mark.slow
@pytest.mark.every_version
def test_fsdp2_loop(stock, tmp_path):
    printed = run("fsdp2_loop.py", 4, tmp_path, "--length", "11")
    check(printed, tmp_path, stock, language_loss, TOKENS[:88].view(2, 4, 11))


def test_dpo_loss(stock, tmp_path):
    reference = copy.deepcopy(stock)
    pairs = [TOKENS[:30].split([9, 14, 7]), TOKENS[20:45].split([12, 3, 10]), TOKENS[:30].split([9, 14, 7])]
    lines = (dict(zip(("prompt", "chosen", "rejected"), map(words, pair), strict=True)) for pair in pairs)
    (tmp_path / "data").write_text("\n".join(map(json.dumps, lines)))

    def logprob(model, prompt, answer):
        logits = model(torch.cat([prompt, answer])[None]).logits[0, len(prompt) - 1 : -1]
        return -F.cross_entropy(logits, answer, reduction="sum")

    def objective(model, pair):
        chosen, rejected = (logprob(model, pair[0], one) - logprob(reference, pair[0], one) for one in pair[1:])
        return -F.logsigmoid(0.1 * (chosen - rejected))

    check(run("dpo_loss.py", 2, tmp_path), tmp_path, stock, objective, pairs, clip=torch.inf)
