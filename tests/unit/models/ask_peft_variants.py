"""Has peft load our adapters, and make and train its own: python ask_peft_variants.py FOLDER."""

import json
import sys
from pathlib import Path

import peft
import torch
from safetensors.numpy import save_file
from transformers import AutoModelForCausalLM

folder = Path(sys.argv[1])
request = json.loads((folder / "request.json").read_text())
ids, answer = torch.tensor(request["ids"]), {}


class EveryOtherChannel(torch.nn.Module):
    """Dropout with a mask that both libraries can have."""

    def forward(self, x):
        return x * 2 * (torch.arange(x.shape[-1]) % 2) if self.training else x


def base(case):
    model = AutoModelForCausalLM.from_pretrained(case["base"])
    if case["rows"]:
        model.resize_token_embeddings(case["rows"])
    return model


def logits(model):
    return model.eval()(ids).logits.detach().numpy()


def train(model):
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer) and model.peft_config["default"].lora_dropout:
            layer.lora_dropout["default"] = EveryOtherChannel()
    optimizer, losses = (
        torch.optim.SGD([each for each in model.parameters() if each.requires_grad], request["rate"]),
        [],
    )
    for _ in range(request["steps"]):
        optimizer.zero_grad()
        losses.append(model.train()(ids, labels=ids).loss)
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach().numpy()


for name, case in request["ours"].items():
    answer[f"ours/{name}"] = logits(peft.PeftModel.from_pretrained(base(case), folder / "ours" / name))
for name, case in request["theirs"].items():
    torch.manual_seed(0)
    model = peft.get_peft_model(base(case), peft.LoraConfig(r=2, task_type="CAUSAL_LM", **case["settings"]))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.05 * parameter.requires_grad
    model.save_pretrained(folder / "theirs" / name)
    answer[f"theirs/{name}"] = logits(model)
    answer[f"losses/{name}"] = train(model)
    answer[f"trained/{name}"] = logits(model)
save_file(answer, folder / "answer.safetensors")
