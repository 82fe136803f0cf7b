"""Ask two questions about one long text. The second reuses the split cache of the first.

torchrun --nproc-per-node 2 generate.py --text book.txt
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import spcore

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--text", type=Path, required=True)
parser.add_argument("--new-tokens", type=int, default=40)
args = parser.parse_args()

device = spcore.init()

tokenizer = AutoTokenizer.from_pretrained(args.model)
dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
model = spcore.parallelize(AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device))
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True) if dist.get_rank() == 0 else None

tokens, cache = torch.empty(1, 0, dtype=torch.long, device=device), None
for question in (args.text.read_text(encoding="utf-8") + "\n\nWhat is this text about?", "Give it a title."):
    turn = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
    tokens = torch.cat([tokens, torch.tensor([turn["input_ids"]], device=device)], dim=1)
    output = model.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        past_key_values=cache,
        max_new_tokens=args.new_tokens,
        streamer=streamer,
        return_dict_in_generate=True,
    )
    tokens, cache = output.sequences, output.past_key_values

print(f"rank {dist.get_rank()} holds {cache.layers[0].keys.shape[2]} of {cache.get_seq_length()} cached tokens")
dist.destroy_process_group()
