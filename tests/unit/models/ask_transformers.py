"""Answers FOLDER/request.json in FOLDER/answer.json. It runs in an environment with transformers and peft."""

import json
import sys
from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM

folder = Path(sys.argv[1])
request, answer = json.loads((folder / "request.json").read_text()), {}
torch.set_grad_enabled(False)
torch.manual_seed(0)


def logits(model):
    return model.eval()(torch.tensor(request["ids"])).logits.tolist()


for name in request.get("load", []):
    loader = peft.AutoPeftModelForCausalLM if (folder / name / "adapter_config.json").exists() else AutoModelForCausalLM
    answer[name] = logits(loader.from_pretrained(folder / name))

for name, base in request.get("adapt", {}).items():
    config = peft.LoraConfig(r=2, lora_alpha=3, lora_dropout=0.1, init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    model.save_pretrained(folder / name)
    answer[name] = logits(model)

for name, prompts in request.get("generate", {}).items():
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    rows = (model.generate(torch.tensor([row]), max_new_tokens=request["tokens"], do_sample=False) for row in prompts)
    answer[name] = [row[0, len(prompt) :].tolist() for row, prompt in zip(rows, prompts, strict=True)]

(folder / "answer.json").write_text(json.dumps(answer))
