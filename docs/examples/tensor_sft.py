"""TRL's supervised fine-tuning with tensor parallelism, which needs the model loaded before the trainer is made.

It takes the arguments of `trl.scripts.sft`, and the launcher's two. `spcore plan --devices` prints a whole command.

torchrun --nproc-per-node 8 tensor_sft.py --sequence-parallel-size 4 --model_name_or_path Qwen/Qwen3-8B \\
    --dataset_name trl-lib/Capybara --output_dir tuned --save_only_model \\
    --model_init_kwargs '{"distributed_config": {"fsdp_size": 4, "tp_size": 2}}'
"""

import json

import spcore_train
import torch
import transformers
from datasets import load_dataset
from trl import ModelConfig, ScriptArguments, SFTConfig, SFTTrainer, TrlParser, get_peft_config


class SequenceParallelTrainer(spcore_train.SequenceParallelMixin, SFTTrainer):
    pass


parser = TrlParser((ScriptArguments, SFTConfig, ModelConfig))
parser.add_argument("--sequence-parallel-size", type=int, required=True)
parser.add_argument("--sequence-parallel-options", type=json.loads, default={})
script, training, loading, parallel = parser.parse_args_into_dataclasses()

config = transformers.AutoConfig.from_pretrained(loading.model_name_or_path)
model_class = getattr(transformers, config.architectures[0])
model = model_class.from_pretrained(loading.model_name_or_path, dtype=loading.dtype, **training.model_init_kwargs)
training.model_init_kwargs = None

trainer = SequenceParallelTrainer(
    model=model,
    args=training,
    train_dataset=load_dataset(script.dataset_name, name=script.dataset_config, split=script.dataset_train_split),
    peft_config=get_peft_config(loading),
    sequence_parallel_size=parallel.sequence_parallel_size,
    sequence_parallel_options=parallel.sequence_parallel_options,
)
trainer.train()
trainer.save_model()
torch.distributed.destroy_process_group()
