"""One epoch of LoRA with TRL and PEFT, for `benchmarks.finetuning`. It imports nothing of slm.

python benchmarks/trl_epoch.py MODEL ROWS.jsonl OUT [SFTConfig settings as JSON]
"""

import json
import sys
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

model, rows_file, out, *changes = sys.argv[1:]
rows = [
    {
        "prompt": [{"role": "user", "content": row["prompt"]}],
        "completion": [{"role": "assistant", "content": row["completion"]}],
    }
    for row in map(json.loads, Path(rows_file).read_text().splitlines())
]
settings = {
    "use_cpu": True,
    "bf16": False,
    "model_init_kwargs": {"dtype": "float32"},
    "gradient_checkpointing": False,
    "per_device_train_batch_size": 6,
    "num_train_epochs": 1,
    "learning_rate": 1e-3,
    "report_to": [],
}
trainer = SFTTrainer(
    model,
    SFTConfig(out, **settings | json.loads(changes[0] if changes else "{}")),
    train_dataset=Dataset.from_list(rows),
    peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
)
print(json.dumps(trainer.train().metrics))
