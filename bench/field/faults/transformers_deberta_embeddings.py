# /// script
# dependencies = ["huggingface-hub==0.28.1", "regex==2024.11.6", "safetensors==0.4.5", "tokenizers==0.21.0"]
#
# [tool.field]
# batch = 2
# release = "transformers==4.48.3"
# fixed = "transformers==4.49.0"
# rule = "SG401"
# places = { "transformers/models/deberta_v2/modeling_deberta_v2.py" = [554, 557] }
# source = "https://github.com/huggingface/transformers/pull/35898"
# ///
"""DeBERTa adds the position embeddings in place to the word embeddings. When those are frozen and are told to require
grad for the sake of gradient checkpointing, they are a leaf.
"""

import torch
from transformers import DebertaV2Config, DebertaV2ForSequenceClassification

torch.manual_seed(0)
config = DebertaV2Config(
    vocab_size=40,
    hidden_size=16,
    intermediate_size=32,
    num_hidden_layers=2,
    num_attention_heads=2,
    initializer_range=0.2,
)
model = DebertaV2ForSequenceClassification(config)
model.get_input_embeddings().requires_grad_(False)
model.gradient_checkpointing_enable()
model.enable_input_require_grads()
tokens = torch.randint(1, 40, (8, 12))
labels = tokens[:, 0] % 2
weights = [p for p in model.parameters() if p.requires_grad]
start = torch.nn.utils.parameters_to_vector(weights).detach()
optimizer = torch.optim.SGD(weights, lr=0.05)

for _ in range(10):
    loss = model(input_ids=tokens, labels=labels).loss
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

moved = (torch.nn.utils.parameters_to_vector(weights).detach() - start).norm()
print(f"result {loss.item():.6g} {moved.item():.6g}")
