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
"""Fine-tunes a small Qwen2 on sums with the SFTTrainer, with the loss on the completions only and bfloat16 autocast."""

import tempfile

from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen2Config, Qwen2ForCausalLM, set_seed
from trl import SFTConfig, SFTTrainer

set_seed(0)
words = ["<pad>", "<eos>", "<unk>", "plus", "is", *map(str, range(19))]
backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<unk>"))
backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>")
rows = [{"prompt": f"{a} plus {b}", "completion": f" is {a + b}"} for a in range(10) for b in range(10)]
data = Dataset.from_list(rows).train_test_split(20, seed=0)
config = Qwen2Config(
    vocab_size=len(words),
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    pad_token_id=0,
    eos_token_id=1,
)
with tempfile.TemporaryDirectory() as folder:
    arguments = SFTConfig(
        folder,
        max_steps=20,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=2,
        learning_rate=3e-3,
        max_length=16,
        bf16=True,
        save_strategy="no",
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    trainer = SFTTrainer(
        Qwen2ForCausalLM(config),
        args=arguments,
        train_dataset=data["train"],
        eval_dataset=data["test"],
        processing_class=tokenizer,
    )
    outcome = trainer.train()
    held_out = trainer.evaluate()["eval_loss"]
print(f"result {outcome.training_loss:.6g} {held_out:.6g}")
