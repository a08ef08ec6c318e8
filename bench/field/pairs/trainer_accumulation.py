# /// script
# dependencies = [
#     "accelerate==1.16.0",
#     "datasets==5.2.0",
#     "diffusers==0.44.0",
#     "peft==0.22.0",
#     "sentence-transformers==6.3.0",
#     "transformers==5.27.1",
#     "trl==1.21.0",
# ]
#
# [tool.pair]
# commands = ["python train.py --batch 8", "python train.py --batch 2 --accumulate 4"]
# tolerance = 1e-6
# ///
"""The Trainer on a small Llama, with prompts of uneven length masked out, on one batch or on four accumulated ones."""

import argparse

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=8)
parser.add_argument("--accumulate", type=int, default=1)
args = parser.parse_args()

set_seed(0)
tokens = (torch.randint(64, (96, 1)) + torch.randint(1, 3, (96, 1)) * torch.arange(16)) % 64
prompts = torch.arange(16) < torch.randint(1, 15, (96, 1))
data = [{"input_ids": x, "labels": y} for x, y in zip(tokens, tokens.masked_fill(prompts, -100), strict=True)]
config = LlamaConfig(
    vocab_size=64,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    use_cache=False,
)
arguments = TrainingArguments(
    "output",
    max_steps=20,
    per_device_train_batch_size=args.batch,
    gradient_accumulation_steps=args.accumulate,
    learning_rate=3e-3,
    weight_decay=0.01,
    lr_scheduler_type="cosine",
    save_strategy="no",
    use_cpu=True,
    report_to="none",
    disable_tqdm=True,
)
print(Trainer(LlamaForCausalLM(config), arguments, train_dataset=data).train().training_loss)
