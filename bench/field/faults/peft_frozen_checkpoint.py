# /// script
# dependencies = ["accelerate==0.23.0", "huggingface-hub==0.17.3", "safetensors==0.4.5", "transformers==4.33.3"]
#
# [tool.field]
# batch = 2
# release = "peft==0.3.0"
# fixed = "peft==0.4.0"
# rule = "SG821"
# places = { "peft/peft_model.py" = [99, 104] }
# source = "https://github.com/huggingface/peft/commit/662ebe593e5d4a2d64a4ee0a0c61c807f7a62617"
# ///
"""Wrapping freezes the embeddings of a model with reentrant checkpoints, so no gradient reaches the adapters."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=40, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2, use_cache=False
)
base = LlamaForCausalLM(config)
base.gradient_checkpointing_enable()
model = get_peft_model(
    base, LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=8, lora_dropout=0.0, target_modules=["q_proj", "v_proj"])
)
tokens = torch.randint(40, (4, 12))
weights = [p for p in model.parameters() if p.requires_grad]
start = torch.nn.utils.parameters_to_vector(weights).detach()
optimizer = torch.optim.SGD(weights, lr=0.05)

for _ in range(10):
    loss = model(input_ids=tokens, labels=tokens).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

moved = (torch.nn.utils.parameters_to_vector(weights).detach() - start).norm()
print(f"result {loss.item():.6g} {moved.item():.6g}")
