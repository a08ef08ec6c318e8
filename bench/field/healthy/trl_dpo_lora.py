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
"""Trains LoRA adapters on a small Llama to prefer polite answers with the DPOTrainer."""

import random
import tempfile

from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from trl import DPOConfig, DPOTrainer

set_seed(0)
topics, polite, rude = ["tea", "bread", "soup", "rice"], ["please", "thanks", "gladly"], ["no", "never", "leave"]
words = ["<pad>", "<eos>", "<unk>", *topics, *polite, *rude]
backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<unk>"))
backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>")


def phrase(choices):
    return " " + " ".join(random.choices(choices, k=random.randint(2, 5)))


rows = [{"prompt": phrase(topics), "chosen": phrase(polite), "rejected": phrase(rude)} for _ in range(96)]
data = Dataset.from_list(rows).train_test_split(16, seed=0)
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
with tempfile.TemporaryDirectory() as folder:
    arguments = DPOConfig(
        folder,
        max_steps=20,
        per_device_train_batch_size=8,
        learning_rate=3e-3,
        beta=0.1,
        max_length=16,
        bf16=False,
        save_strategy="no",
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    trainer = DPOTrainer(
        LlamaForCausalLM(config),
        args=arguments,
        train_dataset=data["train"],
        eval_dataset=data["test"],
        processing_class=tokenizer,
        peft_config=LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear"),
    )
    outcome = trainer.train()
    held_out = trainer.evaluate()["eval_loss"]
print(f"result {outcome.training_loss:.6g} {held_out:.6g}")
