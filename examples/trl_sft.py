"""Fine-tune with TRL's SFTTrainer. Kill a worker, or stop the job and start it again.

torchrun --nproc-per-node 5 examples/trl_sft.py 3,2 MODEL DATA.jsonl OUT_FOLDER
"""

import os
import sys
from pathlib import Path

from datasets import load_dataset
from trl import SFTConfig

from ntp_ext.integrations.trl import SFTTrainer, init  # changed: in place of trl's SFTTrainer

tp, model, data, out = sys.argv[1:]

with init(tp) as job:  # new, and before the arguments are made
    print(f"worker {job.worker} has pid {os.getpid()}")
    args = SFTConfig(
        out,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=4,
        num_train_epochs=1,
        logging_steps=1,
        save_steps=100,
        bf16=job.device.type == "cuda",
    )
    dataset = load_dataset("json", data_files=data, split="train")
    trainer = SFTTrainer(model, args, train_dataset=dataset, job=job)  # changed: job
    trainer.train(resume_from_checkpoint=any(Path(out).glob("checkpoint-*")))
    trainer.save_model()
