"""Fine-tune a causal LM with Lightning on a data x sequence mesh. DDP averages the gradients over all ranks.

torchrun --nproc-per-node 4 lightning_ddp.py HuggingFaceTB/SmolLM2-135M book.txt tuned/ --sequence-ranks 2
"""

import argparse
import os
from pathlib import Path

import lightning
import spcore_train
import torch
from lightning.pytorch.loggers import CSVLogger
from transformers import AutoModelForCausalLM, AutoTokenizer

import spcore


class LanguageModel(lightning.LightningModule):
    def __init__(self, args, training_set, validation_set):
        super().__init__()
        self.args = args
        self.training_set = training_set
        self.validation_set = validation_set
        self.model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
        self.mesh = None

    def setup(self, stage):
        # Lightning has made the process group by now, and has not yet wrapped the model. It calls this for each stage.
        if self.mesh is None:
            self.mesh = spcore_train.make_mesh(self.args.sequence_ranks)
            spcore.parallelize(self.model.to(self.trainer.strategy.root_device), self.mesh["sequence"])

    def train_dataloader(self):
        return spcore_train.make_loader(self.training_set, self.mesh, batch_size=self.args.batch_size, shuffle=True)

    def val_dataloader(self):
        return spcore_train.make_loader(self.validation_set, self.mesh, batch_size=self.args.batch_size)

    def on_train_epoch_start(self):
        self.trainer.train_dataloader.set_epoch(self.current_epoch)  # Lightning does it only for a DataLoader

    def training_step(self, tokens):
        loss = self.model(input_ids=tokens, labels=tokens).loss
        self.log_over_groups("loss", loss)
        self.log_over_groups("tokens", float(tokens.numel()), reduce_fx="sum")
        return loss

    def validation_step(self, tokens):
        loss = self.model(input_ids=tokens, labels=tokens).loss
        self.log_over_groups("validation_loss", loss, batch_size=len(tokens))

    def log_over_groups(self, name, value, **options):
        """A group's ranks hold the same value, which a sum over the world would count once for each."""
        self.log(name, value, sync_dist=True, sync_dist_group=self.mesh["data"].get_group(), **options)

    def configure_optimizers(self):
        return getattr(torch.optim, self.args.optimizer)(self.parameters(), lr=self.args.learning_rate)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a checkpoint's name or folder")
    parser.add_argument("text", type=Path, help="a text file")
    parser.add_argument("output", type=Path, help="the folder for the model and for metrics.csv")
    parser.add_argument("--sequence-ranks", type=int, default=2, help="ranks that share a sequence")
    parser.add_argument("--length", type=int, default=2048, help="tokens in a sequence")
    parser.add_argument("--batch-size", type=int, default=1, help="sequences in a group's batch")
    parser.add_argument("--accumulation", type=int, default=2, help="backward passes in a step")
    parser.add_argument("--held-out", type=int, default=4, help="sequences to validate on")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--optimizer", choices=["AdamW", "SGD"], default="AdamW")
    parser.add_argument("--learning-rate", type=float, default=1e-5)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer(args.text.read_text(encoding="utf-8"), return_tensors="pt").input_ids[0]
    count = len(tokens) // args.length
    if count <= args.held_out:
        parser.error(f"the text has {count} sequences of {args.length} tokens, and {args.held_out} are held out")
    sequences = tokens[: count * args.length].view(count, args.length)
    module = LanguageModel(args, sequences[args.held_out :], sequences[: args.held_out])

    ranks_on_node = int(os.environ["LOCAL_WORLD_SIZE"])
    trainer = lightning.Trainer(
        strategy="ddp",
        devices=ranks_on_node,
        num_nodes=int(os.environ["WORLD_SIZE"]) // ranks_on_node,
        use_distributed_sampler=False,  # Lightning's would give each rank of a group other samples
        accumulate_grad_batches=args.accumulation,
        gradient_clip_val=1.0,
        max_epochs=args.epochs,
        logger=CSVLogger(args.output, name="", version=""),
        log_every_n_steps=1,
        enable_checkpointing=False,
    )
    trainer.fit(module)
    if trainer.is_global_zero:
        module.model.save_pretrained(args.output)
        tokenizer.save_pretrained(args.output)
    trainer.strategy.barrier()


if __name__ == "__main__":
    main()
