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
"""Trains a small T5 to reverse sequences with the Seq2SeqTrainer, Adafactor and label smoothing."""

import tempfile

import torch
from datasets import Dataset
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, T5Config, T5ForConditionalGeneration, set_seed

set_seed(0)
config = T5Config(vocab_size=24, d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4, decoder_start_token_id=0)
model = T5ForConditionalGeneration(config)
sources = torch.randint(2, 24, (192, 8))
labels = torch.nn.functional.pad(sources.flip(1), (0, 1), value=config.eos_token_id)
columns = {
    "input_ids": sources.tolist(),
    "labels": labels.tolist(),
    "decoder_input_ids": model.prepare_decoder_input_ids_from_labels(labels).tolist(),
}
data = Dataset.from_dict(columns).train_test_split(32, seed=0)

with tempfile.TemporaryDirectory() as folder:
    arguments = Seq2SeqTrainingArguments(
        folder,
        num_train_epochs=2,
        per_device_train_batch_size=16,
        optim="adafactor",
        learning_rate=5e-3,
        label_smoothing_factor=0.1,
        eval_strategy="epoch",
        save_strategy="epoch",
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Seq2SeqTrainer(model, arguments, train_dataset=data["train"], eval_dataset=data["test"])
    outcome = trainer.train()
    held_out = trainer.evaluate()["eval_loss"]
print(f"result {outcome.training_loss:.6g} {held_out:.6g}")
