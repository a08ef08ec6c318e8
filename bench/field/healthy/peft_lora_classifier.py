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
"""Trains LoRA adapters and a classification head on a frozen BERT, then merges the adapters."""

import torch
from peft import LoraConfig, TaskType, get_peft_model
from torch.utils.data import DataLoader
from transformers import BertConfig, BertForSequenceClassification, get_linear_schedule_with_warmup, set_seed

set_seed(0)
labels = torch.randint(3, (192,))
mask = (torch.arange(12) < torch.randint(6, 13, (192, 1))).long()
tokens = (torch.randint(1, 9, (192, 12)) + 8 * labels[:, None]) * mask
rows = [{"input_ids": t, "attention_mask": m, "labels": y} for t, m, y in zip(tokens, mask, labels, strict=True)]
loader = DataLoader(rows[:160], batch_size=16, shuffle=True)

config = BertConfig(
    vocab_size=32,
    hidden_size=32,
    num_hidden_layers=2,
    num_attention_heads=4,
    intermediate_size=64,
    num_labels=3,
    initializer_range=0.1,
)
lora = LoraConfig(task_type=TaskType.SEQ_CLS, r=4, lora_alpha=8, lora_dropout=0.05, target_modules=["query", "value"])
model = get_peft_model(BertForSequenceClassification(config), lora)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
scheduler = get_linear_schedule_with_warmup(optimizer, 3, 3 * len(loader))

for _ in range(3):
    model.train()
    for batch in loader:
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

merged = model.merge_and_unload().eval()
with torch.no_grad():
    held_out = merged(input_ids=tokens[160:], attention_mask=mask[160:], labels=labels[160:]).loss
print(f"result {held_out:.6g}")
