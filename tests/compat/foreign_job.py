"""For the interpreter of PaddleNLP or PaddleFormers: their own models and adapters on our Trainer.

python -m paddletrainer launch --nproc 2 tests/compat/foreign_job.py LIBRARY FOLDER LAYOUT...   # trains and saves
python tests/compat/foreign_job.py LIBRARY FOLDER single                                        # the same, alone
python tests/compat/foreign_job.py LIBRARY FOLDER load    # writes FOLDER/results.json from what they saved
"""

import importlib
import json
import sys
from pathlib import Path

import numpy as np

import paddletrainer
from paddletrainer import cli

paddletrainer.Trainer  # noqa: B018  (This sets up Paddle for the ranks before the library imports it.)
import paddle  # noqa: E402

LIBRARY, FOLDER = sys.argv[1], Path(sys.argv[2])
transformers, peft = (importlib.import_module(f"{LIBRARY}.{name}") for name in ("transformers", "peft"))
importlib.import_module(f"{LIBRARY}.utils.log").logger.set_level("ERROR")
SHAPE = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 8}
SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2, "tie_word_embeddings": False}
LAYOUTS = {
    "single": {"per_device_train_batch_size": 4},
    "data": {"per_device_train_batch_size": 2},
    "stage2": {"per_device_train_batch_size": 2, "sharding": "stage2"},
    "stage3": {"per_device_train_batch_size": 2, "sharding": "stage3"},
    "tensor": {"per_device_train_batch_size": 4, "tensor_parallel_degree": 2},
}
DEGREE = "tensor_parallel_degree" if LIBRARY == "paddlenlp" else "tensor_model_parallel_size"
NOT_SPLIT = ("llama+pissa", "llama+vera", "llama+lokr")  # These are trained in one process only.
KINDS = {
    "paddlenlp": [
        "llama",
        "llama+lora",
        "fused",
        "fused+lora",
        "llama+prefix",
        "llama+pissa",
        "llama+vera",
        "llama+lokr",
    ],
    "paddleformers": ["llama", "llama+lora", "ernie", "ernie+lora"],
}[LIBRARY]
IDS = np.random.RandomState(0).randint(3, 64, [16, 9])
ROWS = [{"input_ids": ids[:-1], "labels": ids[1:]} for ids in IDS]


def base_class(kind):
    return getattr(transformers, "Ernie4_5ForCausalLM" if kind.startswith("ernie") else "LlamaForCausalLM")


def config_of(kind, folder):
    config = base_class(kind).config_class.from_pretrained(str(folder))
    config.fuse_rms_norm = False  # That kernel needs a GPU.
    if kind.startswith("fused"):  # The config's constructor and its file both drop these two.
        config.fuse_attention_qkv = config.fuse_attention_ffn = True
    return config


def base(kind, args=None):
    folder = FOLDER / "bases" / kind.partition("+")[0]
    if not folder.is_dir():
        model = base_class(kind)(base_class(kind).config_class(**SHAPE))
        model.save_pretrained(str(folder))
        np.savez(folder / "whole.npz", **{name: value.numpy() for name, value in model.state_dict().items()})
    config = config_of(kind, folder)
    if getattr(args, DEGREE, 1) > 1:
        setattr(config, DEGREE, args.tensor_parallel_degree)
        config.tensor_parallel_rank, config.tensor_parallel_output = args.tensor_parallel_rank, False
    if LIBRARY == "paddlenlp":
        return base_class(kind).from_pretrained(str(folder), config=config)
    # With several processes, PaddleFormers loads only onto GPUs.
    model, whole = base_class(kind)(config), np.load(folder / "whole.npz")
    for name, tensor in model.state_dict().items():
        tensor.set_value(own_part(name, whole[name], tensor, config.tensor_parallel_rank))
    return model


def own_part(name, whole, tensor, rank):
    if not tensor.is_distributed:
        return whole
    halves = np.split(whole, 2 if "up_gate_proj" in name else 1, -1)
    return np.concatenate([np.split(half, 2, tensor.split_axis)[rank] for half in halves], -1)


def prefix_keywords():
    return {"postprocess_past_key_value": peft.prefix.llama_postprocess_past_key_value}


def build(kind, args):
    paddle.seed(0)
    model, adapter = base(kind, args), kind.partition("+")[2]
    targets = {"target_modules": [".*(q|qkv|o|up|fused|up_gate)_proj"], "dtype": "float32"}
    if adapter in ("lora", "pissa"):
        settings = {DEGREE: getattr(args, DEGREE)} | ({"pissa": True} if adapter == "pissa" else {})
        model = peft.LoRAModel(model, peft.LoRAConfig(r=4, **targets, **settings))
        model.mark_only_lora_as_trainable()
    elif adapter == "prefix":
        config = peft.PrefixConfig(
            num_prefix_tokens=3, num_attention_heads=2, num_hidden_layers=2, hidden_size=16, dtype="float32"
        )
        model = peft.PrefixModelForCausalLM(model, config, **prefix_keywords())
    elif adapter == "vera":
        config = peft.VeRAConfig(r=4, vera_alpha=4, pissa_init=True, target_modules=[".*o_proj"], dtype="float32")
        model = peft.VeRAModel(model, config)
        model.mark_only_vera_as_trainable(notfreezeB=True)
    elif adapter == "lokr":
        origin = str(FOLDER / "bases" / "llama")
        model = peft.LoKrModel(model, peft.LoKrConfig(lokr_dim=2, base_model_name_or_path=origin, **targets))
    return model


def load(kind, folder):
    adapter = kind.partition("+")[2]
    if not adapter:
        return base_class(kind).from_pretrained(str(folder), config=config_of(kind, folder))
    wrapper = {"prefix": "PrefixModelForCausalLM", "vera": "VeRAModel", "lokr": "LoKrModel"}.get(adapter, "LoRAModel")
    keywords = prefix_keywords() if adapter == "prefix" else {}
    return getattr(peft, wrapper).from_pretrained(base(kind), str(folder), **keywords)


def trainer_for(kind, layout, folder, library=paddletrainer):
    settings = {"device": "cpu", "report_to": [], "disable_tqdm": True, "learning_rate": 1e-2, "logging_steps": 1}
    args = library.TrainingArguments(str(folder), max_steps=4, save_steps=2, **settings, **LAYOUTS[layout])
    return library.Trainer(build(kind, args), args=args, train_dataset=ROWS, eval_dataset=ROWS)


def train(kind, layout):
    folder = FOLDER / "runs" / f"{kind} {layout}"
    trainer, scores = trainer_for(kind, layout, folder), {}
    assert kind.startswith("fused") == any("gate_up_fused_proj" in name for name in trainer.model.state_dict())
    trainer.train()
    trainer.save_model(folder / "saved")
    scores["trained"] = trainer.evaluate()["eval_loss"]
    trainer = trainer_for(kind, layout, folder / "resumed")
    trainer.train(folder / "checkpoint-2")
    scores["resumed"] = trainer.evaluate()["eval_loss"]
    if trainer.is_world_process_zero():
        (folder / "scores.json").write_text(json.dumps(scores))


def loss_of(model):
    model.eval()
    return model(input_ids=paddle.to_tensor(IDS[:, :-1]), labels=paddle.to_tensor(IDS[:, 1:]))[0].item()


def results_of(folder):
    kind, results = folder.name.split()[0], json.loads((folder / "scores.json").read_text())
    results["saved"] = loss_of(load(kind, folder / "saved"))
    if "+" in kind:
        results["checkpoint"] = loss_of(load(kind, folder / "checkpoint-4"))
    elif LIBRARY == "paddleformers" and folder.name != "ernie tensor":  # That one is stored in the order of its ranks.
        cli.main(["export", str(folder / "checkpoint-4"), str(folder / "exported")])
        results["exported"] = loss_of(load(kind, folder / "exported"))
    return results


if __name__ == "__main__":
    if sys.argv[3] == "load":
        paddle.set_device("cpu")
        found = {folder.name: results_of(folder) for folder in sorted((FOLDER / "runs").iterdir())}
        (FOLDER / "results.json").write_text(json.dumps(found, indent=1))
    else:
        for layout in sys.argv[3:]:
            for kind in KINDS:
                if layout == "single" or kind not in NOT_SPLIT:
                    train(kind, layout)
