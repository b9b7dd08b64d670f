"""Answers FOLDER/request.json about hidden states and classifiers, in an environment with transformers and peft."""

import json
import sys
from pathlib import Path

import peft
import torch
from safetensors.numpy import save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

folder = Path(sys.argv[1])
request, answer, without_class = json.loads((folder / "request.json").read_text()), {}, []
ids = torch.tensor(request["ids"])
batch = {"input_ids": ids, "attention_mask": (ids != request["pad"]).long()}
torch.manual_seed(0)

for name, path in request["language_models"].items():
    model = AutoModelForCausalLM.from_pretrained(path).eval()
    states = torch.stack(model(ids[:1], output_hidden_states=True).hidden_states)
    states.sin().sum().backward()
    answer[f"{name} states"] = states
    answer[f"{name} gradient"] = model.get_input_embeddings().weight.grad[ids[0]]

torch.set_grad_enabled(False)
for name in request["classifiers"]:
    try:
        model, found = AutoModelForSequenceClassification.from_pretrained(
            folder / "ours" / name, output_loading_info=True
        )
    except ValueError as error:
        assert "Unrecognized configuration class" in str(error)
        without_class.append(name)
        continue
    assert not found["missing_keys"] and not found["mismatched_keys"], found
    assert model.config.architectures == [type(model).__name__]
    assert model.config.id2label[2] == "good"
    answer[f"{name} ours"] = model.eval()(**batch).logits
    model.score.weight.normal_()
    model.save_pretrained(folder / "theirs" / name)
    answer[f"{name} theirs"] = model(**batch).logits

for name, (settings, labels) in request["losses"].items():
    model = AutoModelForSequenceClassification.from_pretrained(folder / "ours" / "llama", **settings).eval()
    answer[f"{name} loss"] = model(**batch, labels=torch.tensor(labels)).loss.reshape(1)

for name, path in request["adapters"].items():

    def base(path=path):
        model = AutoModelForSequenceClassification.from_pretrained(path, num_labels=3)
        model.config.get_text_config().pad_token_id = request["pad"]
        return model

    answer[f"{name} our adapter"] = (
        peft.PeftModel.from_pretrained(base(), folder / "lora" / name).eval()(**batch).logits
    )
    targets = ["c_attn"] if name == "gpt2" else ["down_proj"]
    config = peft.LoraConfig(r=2, init_lora_weights=False, task_type="SEQ_CLS", target_modules=targets)
    model = peft.get_peft_model(base(), config)
    model.save_pretrained(folder / "peft" / name)
    answer[f"{name} their adapter"] = model.eval()(**batch).logits

save_file({key: value.detach().contiguous().numpy() for key, value in answer.items()}, folder / "answers.safetensors")
(folder / "without_class.json").write_text(json.dumps(without_class))
