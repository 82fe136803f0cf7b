"""Fine-tune a vision-language model, with each sample's patches and tokens split over all ranks.

    torchrun --nproc-per-node 2 finetune_vlm.py HuggingFaceTB/SmolVLM-256M-Instruct samples.jsonl tuned/

Each line of the data is {"images": ["page.png"], "question": "...", "answer": "..."}, with paths relative to the file.
"""

import argparse
import json
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.image_utils import load_image

import spcore


def encode(processor, sample, folder):
    """One conversation as a batch, with only the answer scored."""
    images = [load_image(str(folder / name)) for name in sample.get("images", [])]
    content = [*({"type": "image"} for _ in images), {"type": "text", "text": sample["question"]}]
    question = {"role": "user", "content": content}
    answer = {"role": "assistant", "content": [{"type": "text", "text": sample["answer"]}]}

    def process(messages, **options):
        text = processor.apply_chat_template(messages, tokenize=False, **options)
        return processor(
            text=[text], images=[images] if images else None, add_special_tokens=False, return_tensors="pt"
        )

    batch = process([question, answer])
    batch["labels"] = batch["input_ids"].clone()
    batch["labels"][:, : process([question], add_generation_prompt=True)["input_ids"].shape[1]] = -100
    return batch


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a checkpoint's name or folder")
    parser.add_argument("data", type=Path, help="a JSON Lines file")
    parser.add_argument("output", type=Path, help="the folder to save to")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--learning-rate", type=float, default=1e-5)
    args = parser.parse_args()
    samples = [json.loads(line) for line in args.data.read_text(encoding="utf-8").split("\n") if line.strip()]

    device = spcore.init()

    processor = AutoProcessor.from_pretrained(args.model)
    model = AutoModelForImageTextToText.from_pretrained(args.model, dtype=torch.float32).to(device).train()
    spcore.parallelize(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate)

    # There is no distributed sampler: every rank reads the same sample, and spcore splits it.
    for step, sample in enumerate(samples * args.epochs):
        loss = model(**encode(processor, sample, args.data.parent).to(device)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            if step == 0:
                print(spcore.explain(model))
            print(f"step {step}: loss {loss.item():.6f}", flush=True)

    if dist.get_rank() == 0:
        model.save_pretrained(args.output)
        processor.save_pretrained(args.output)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
