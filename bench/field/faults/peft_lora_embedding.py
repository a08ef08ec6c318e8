# /// script
# dependencies = ["accelerate==0.23.0", "huggingface-hub==0.17.3", "safetensors==0.4.5", "transformers==4.33.3"]
#
# [tool.field]
# batch = 2
# release = "peft==0.9.0"
# fixed = "peft==0.10.0"
# rule = "SG401"
# places = { "peft/tuners/lora/layer.py" = [628] }
# source = "https://github.com/huggingface/peft/commit/34f3fba2b3f76d62a55491524301baca83dbc22b"
# ///
"""A LoRA embedding adds its update in place to the frozen embedding's output, which gradient checkpointing has turned
into a leaf that requires grad.
"""

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=40, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2, use_cache=False
)
base = LlamaForCausalLM(config)
base.gradient_checkpointing_enable()
base.enable_input_require_grads()
model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=["embed_tokens", "v_proj"]))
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
