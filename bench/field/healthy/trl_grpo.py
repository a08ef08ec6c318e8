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
# batch = 2
# ///
"""Trains a small Llama with the GRPOTrainer on a reward for completions made of high digits."""

import tempfile

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from trl import GRPOConfig, GRPOTrainer


def high_digits(completions, **_):
    return [sum(int(word) for word in text.split()) / 54 for text in completions]


set_seed(0)
words = ["<pad>", "<eos>", "<unk>", *map(str, range(10))]
backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<unk>"))
backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(
    tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>", padding_side="left"
)
prompts = Dataset.from_list([{"prompt": f"{a} {b}"} for a in range(10) for b in range(10)])
config = LlamaConfig(
    vocab_size=len(words),
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    pad_token_id=0,
    eos_token_id=1,
    bos_token_id=None,
)
model = LlamaForCausalLM(config)
with tempfile.TemporaryDirectory() as folder:
    arguments = GRPOConfig(
        folder,
        max_steps=16,
        per_device_train_batch_size=16,
        num_generations=4,
        max_completion_length=6,
        learning_rate=3e-3,
        bf16=False,
        save_strategy="no",
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    GRPOTrainer(model, high_digits, args=arguments, train_dataset=prompts, processing_class=tokenizer).train()

model.eval()
with torch.no_grad():
    following = model(tokenizer("3 4", return_tensors="pt").input_ids).logits[0, -1].softmax(dim=0)
print(f"result {following[-3:].sum():.6g}")
