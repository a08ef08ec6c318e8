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
# [tool.field]
# batch = 1
# ///
"""Trains a small Llama on counting sequences with the Trainer, with accumulation, evaluation and checkpoints."""

import tempfile

import torch
from datasets import Dataset
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

set_seed(0)
tokens = (torch.randint(64, (192, 1)) + torch.randint(1, 3, (192, 1)) * torch.arange(16)) % 64
data = Dataset.from_dict({"input_ids": tokens.tolist(), "labels": tokens.tolist()}).train_test_split(32, seed=0)
config = LlamaConfig(
    vocab_size=64,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    tie_word_embeddings=True,
    use_cache=False,
)
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        max_steps=24,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=2,
        learning_rate=3e-3,
        weight_decay=0.01,
        warmup_steps=3,
        lr_scheduler_type="cosine",
        gradient_checkpointing=True,
        eval_strategy="steps",
        eval_steps=8,
        save_steps=8,
        load_best_model_at_end=True,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(LlamaForCausalLM(config), arguments, train_dataset=data["train"], eval_dataset=data["test"])
    outcome = trainer.train()
    held_out = trainer.evaluate()["eval_loss"]
print(f"result {outcome.training_loss:.6g} {held_out:.6g}")
