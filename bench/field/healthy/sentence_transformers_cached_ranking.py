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
"""Trains a BERT sentence encoder on query and passage pairs with the cached in-batch negatives loss."""

import random
import tempfile

from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss
from transformers import BertConfig, BertModel, BertTokenizer, set_seed

set_seed(0)
terms = [f"w{i}" for i in range(60)]
vocabulary = {word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *terms])}
passages = [random.sample(terms, random.randint(5, 8)) for _ in range(192)]
rows = [{"anchor": " ".join(random.sample(words, 3)), "positive": " ".join(words)} for words in passages]
data = Dataset.from_list(rows).train_test_split(32, seed=0)
config = BertConfig(
    vocab_size=len(vocabulary), hidden_size=32, num_hidden_layers=2, num_attention_heads=4, intermediate_size=64
)

with tempfile.TemporaryDirectory() as base, tempfile.TemporaryDirectory() as folder:
    BertModel(config).save_pretrained(base)
    BertTokenizer(vocab=vocabulary).save_pretrained(base)
    model = SentenceTransformer(base, device="cpu")
    arguments = SentenceTransformerTrainingArguments(
        folder,
        num_train_epochs=2,
        per_device_train_batch_size=16,
        learning_rate=2e-3,
        warmup_steps=2,
        save_strategy="no",
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    trainer = SentenceTransformerTrainer(
        model=model,
        args=arguments,
        train_dataset=data["train"],
        eval_dataset=data["test"],
        loss=CachedMultipleNegativesRankingLoss(model, mini_batch_size=8),
    )
    outcome = trainer.train()
    held_out = trainer.evaluate()["eval_loss"]
print(f"result {outcome.training_loss:.6g} {held_out:.6g}")
