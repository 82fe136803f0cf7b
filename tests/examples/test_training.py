"""Each script's losses and saved model must be those of one stock process."""

import copy
import csv
import json
import os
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
from torch.utils.data import DataLoader

from spcore.testing import Step, assert_same_step, example_model, run_ranks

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
    assert tuned.config.architectures == [type(stock).__name__]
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


@pytest.mark.parametrize(
    "options",
    [
        "--expert-ranks 4",
        pytest.param("--tensor-ranks 2", marks=pytest.mark.slow),
        pytest.param("--tensor-ranks 2 --expert-ranks 4", marks=pytest.mark.full),
    ],
)
def test_expert_parallel(stock, tmp_path, options):
    """Ten steps on a sequence x expert and a sequence x tensor mesh."""
    pytest.importorskip("transformers.distributed.expert_parallel")
    stock = example_model("qwen3_moe")
    stock.save_pretrained(tmp_path / "tiny")
    before = copy.deepcopy(stock.state_dict())
    printed = run("expert_parallel.py", 4, tmp_path, "--length", "10", *options.split())
    check(printed, tmp_path, stock, language_loss, TOKENS[None].split(10, dim=1))
    # The weights move little, so it is their changes that are compared.
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    changes = [{name: each.state_dict()[name] - before[name] for name in before} for each in (tuned, stock)]
    assert_same_step(Step(changes[0], {}), Step(changes[1], {}))


def as_under_torchrun():
    """Lightning reads a launcher's variables even when the process group exists."""
    rank, ranks = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, GROUP_RANK="0", WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks)
    os.environ.update(TORCHELASTIC_RUN_ID="test", MASTER_ADDR="127.0.0.1", CUDA_VISIBLE_DEVICES="")


def logged_metrics(folder):
    with (folder / "metrics.csv").open() as file:
        return [{name: float(value) for name, value in row.items() if value} for row in csv.DictReader(file)]


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["fork", pytest.param("torchrun", marks=pytest.mark.full)])
def test_lightning_on_two_groups_of_two_is_stock_on_two_ranks(stock, tmp_path, launcher, torchrun):
    import lightning
    import spcore_train  # noqa: F401  (once for all ranks)

    # 11 sequences to train on: the groups' shares are padded, and an epoch ends in the middle of an accumulation.
    sequences = TOKENS[:98].view(14, 7)
    options = {"length": 7, "held-out": 3, "batch-size": 2, "epochs": 2, "optimizer": "SGD", "learning-rate": 0.1}
    arguments = [tmp_path / name for name in ("tiny", "data", "tuned")]
    arguments += [f"--{name}={value}" for name, value in options.items()]

    class Stock(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = stock.train()

        def training_step(self, tokens):
            loss = language_loss(self.model, tokens)
            self.log("loss", loss, sync_dist=True)
            self.log("tokens", float(tokens.numel()), sync_dist=True, reduce_fx="sum")
            return loss

        def validation_step(self, tokens):
            self.log("validation_loss", language_loss(self.model, tokens), sync_dist=True, batch_size=len(tokens))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def stock_rank():
        as_under_torchrun()
        trainer = lightning.Trainer(
            strategy="ddp",
            devices=2,
            accumulate_grad_batches=2,
            gradient_clip_val=1.0,
            max_epochs=2,
            logger=lightning.pytorch.loggers.CSVLogger(tmp_path / "stock", name="", version=""),
            log_every_n_steps=1,
            enable_checkpointing=False,
        )
        trainer.fit(Stock(), DataLoader(sequences[3:], 2, shuffle=True), DataLoader(sequences[:3], 2))
        return stock.state_dict()

    def split_rank():
        as_under_torchrun()
        sys.argv = ["lightning_ddp.py", *map(str, arguments)]
        runpy.run_path(str(EXAMPLES / "lightning_ddp.py"), run_name="__main__")

    weights = run_ranks(stock_rank, 2, timeout=120)[0]
    if launcher == "fork":
        run_ranks(split_rank, 4, timeout=120)
    else:
        torchrun("lightning_ddp.py", *arguments, ranks=4)

    expected = logged_metrics(tmp_path / "stock")
    assert sum("loss" in row for row in expected) == 4 and sum("validation_loss" in row for row in expected) == 2
    assert logged_metrics(tmp_path / "tuned") == [pytest.approx(row, rel=1e-4) for row in expected]
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned").state_dict()
    before = stock.state_dict()
    updates = [Step({name: after[name] - before[name] for name in before}, {}) for after in (tuned, weights)]
    assert_same_step(*updates)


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
