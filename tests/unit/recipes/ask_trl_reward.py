"""Trains TRL's RewardTrainer on each job of FOLDER/request.json, and writes its logs and final rewards."""

import json
import sys
from importlib.metadata import version
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from trl import RewardConfig, RewardTrainer

folder = Path(sys.argv[1])
request, answer = json.loads((folder / "request.json").read_text()), {"trl": version("trl")}
for name, job in request["jobs"].items():
    quiet = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no", "report_to": []}
    settings = request["settings"] | job["settings"] | quiet
    args = RewardConfig(str(folder / name / "trl"), train_sampling_strategy="sequential", **settings)
    model = AutoModelForSequenceClassification.from_pretrained(folder / name / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder / name / "model")
    rows = Dataset.from_list(job["rows"])
    trainer = RewardTrainer(model, args, train_dataset=rows, processing_class=tokenizer)
    trainer.train()
    logs, first = trainer.state.log_history, trainer.train_dataset[0]
    answer[name] = {key: [log[key] for log in logs if key in log] for key in request["logs"]}
    answer[name] |= {"ids": [first["chosen_ids"], first["rejected_ids"]], "pad_token_id": model.config.pad_token_id}
    with torch.no_grad():
        answer[name]["rewards"] = [model.eval()(torch.tensor([ids])).logits.item() for ids in answer[name]["ids"]]
(folder / "answer.json").write_text(json.dumps(answer))
