"""Small models that behave as those of PaddleNLP do where saving depends on it. `foreign_job.py` runs the real ones."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import paddle
from paddle import nn
from paddle.distributed.fleet.meta_parallel import ColumnParallelLinear, LayerDesc, PipelineLayer, RowParallelLinear

from paddletrainer.distributed import topology

WIDTH = 4
ROWS = [{"x": x, "labels": np.sin(x)} for x in np.random.RandomState(0).randn(16, WIDTH).astype("float32")]


class Config(SimpleNamespace):
    def save_pretrained(self, folder, name="config.json"):
        Path(folder, name).write_text(json.dumps(vars(self)))


def drawn(seed, *shape):
    return np.random.RandomState(seed).normal(0, 0.5, shape).astype("float32")


def own_columns(fused):
    """This rank's slice of gate, and then its slice of up."""
    group = topology.current().tensor
    return np.hstack([np.hsplit(half, group.size)[group.rank] for half in np.hsplit(fused, 2)])


def merge_fused(parts):
    gates, ups = zip(*(np.split(part, 2, axis=-1) for part in parts), strict=True)
    return np.concatenate([*gates, *ups], axis=-1)


class Base(nn.Layer):
    """A gated feed-forward layer whose gate and up are one weight."""

    def __init__(self, seed=0):
        super().__init__()
        group = topology.current().tensor
        self.config = Config(tensor_parallel_degree=group.size, tensor_parallel_rank=group.rank)
        if group.size > 1:
            self.gate_up = ColumnParallelLinear(WIDTH, 2 * WIDTH, has_bias=False, gather_output=False)
            self.down = RowParallelLinear(WIDTH, WIDTH, has_bias=False, input_is_parallel=True)
        else:
            self.gate_up, self.down = (nn.Linear(WIDTH, size, bias_attr=False) for size in (2 * WIDTH, WIDTH))
        self.gate_up.weight.set_value(own_columns(drawn(seed, WIDTH, 2 * WIDTH)))
        self.down.weight.set_value(np.vsplit(drawn(seed + 1, WIDTH, WIDTH), group.size)[group.rank])

    def forward(self, x, labels, extra=0):
        gate, up = (self.gate_up(x) + extra).chunk(2, axis=-1)
        return ((self.down(gate.tanh() * up) - labels) ** 2).mean()

    def get_tensor_parallel_convert_actions(self, config, names, is_split, ignore_error):
        return {"gate_up.weight": merge_fused}

    def save_pretrained(self, folder, state_dict=None):
        self.config.save_pretrained(folder)
        paddle.save(state_dict or self.state_dict(), f"{folder}/model_state.pdparams")


class LoRAModel(nn.Layer):
    """Its `save_pretrained` ignores a state dict, and its file names the tensors as the base does."""

    def __init__(self, model, scaling=2.0, pissa=False):
        super().__init__()
        self.model, degree = model, model.config.tensor_parallel_degree
        self.lora_config = Config(tensor_parallel_degree=degree, scaling=scaling, pissa=pissa)
        for parameter in model.parameters():
            parameter.stop_gradient = True
        values = own_columns(drawn(9, WIDTH, 2 * WIDTH))
        lora_b = self.create_parameter(values.shape, default_initializer=nn.initializer.Assign(values))
        model.gate_up.lora_B = lora_b
        lora_b.is_distributed, lora_b.split_axis = degree > 1, 1
        model.pissa, model.apply_pissa = pissa, False
        model.register_forward_pre_hook(self._add_adapter, with_kwargs=True)

    def _add_adapter(self, model, args, keywords):
        if model.pissa and not model.apply_pissa:
            model.gate_up.weight.set_value(model.gate_up.weight / 2)
            model.apply_pissa = True
        return args, keywords | {"extra": self.lora_config.scaling * keywords["x"] @ model.gate_up.lora_B}

    def forward(self, x, labels):
        return self.model(x=x, labels=labels)

    def get_trainable_state_dict(self):
        return {name: tensor for name, tensor in self.model.state_dict().items() if not tensor.stop_gradient}

    def save_pretrained(self, folder, **ignored):
        self.model.config.save_pretrained(folder)
        self.lora_config.save_pretrained(folder, "lora_config.json")
        paddle.save(self.get_trainable_state_dict(), f"{folder}/lora_model_state.pdparams")


class BiasAdapter(nn.Layer):
    """It trains the biases of a `PipelineLayer`."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, labels):
        return nn.functional.mse_loss(self.model(x), labels)

    def get_trainable_state_dict(self):
        return {name: tensor for name, tensor in self.model.state_dict().items() if not tensor.stop_gradient}

    def save_pretrained(self, folder):
        paddle.save(self.get_trainable_state_dict(), f"{folder}/lora_model_state.pdparams")


def staged_adapter():
    frozen = [
        paddle.ParamAttr(trainable=False, initializer=nn.initializer.Assign(drawn(n, WIDTH, WIDTH))) for n in (0, 1)
    ]
    layers, here = [LayerDesc(nn.Linear, WIDTH, WIDTH, each) for each in frozen], topology.current()
    if here.pipeline.size == 1:
        return BiasAdapter(nn.Sequential(*(layer.build_layer() for layer in layers)))
    return BiasAdapter(PipelineLayer(layers, topology=here.hcg.topology(), loss_fn=nn.MSELoss()))


class PrefixModel(nn.Layer):
    """Every tensor rank holds the whole encoder, and uses its own part of the output."""

    def __init__(self, model, prefix_config=None, postprocess_past_key_value=None):
        super().__init__()
        self.model, self.postprocess_past_key_value = model, postprocess_past_key_value
        degree = model.config.tensor_parallel_degree
        self.prefix_config = prefix_config or Config(tensor_parallel_degree=degree, num_hidden_layers=1)
        for parameter in model.parameters():
            parameter.stop_gradient = True
        self.prefix_encoder, self.prefix_dropout = nn.Embedding(1, 2 * WIDTH), nn.Dropout(0)
        self.prefix_encoder.weight.set_value(drawn(9, 2, degree, WIDTH // degree).swapaxes(0, 1).reshape(1, -1))

    def forward(self, x, labels):
        prefix = self.prefix_encoder(paddle.zeros([1], "int64"))
        config = self.model.config
        return self.model(x, labels, prefix.chunk(config.tensor_parallel_degree, -1)[config.tensor_parallel_rank])

    def save_pretrained(self, folder, **ignored):
        self.prefix_config.save_pretrained(folder, "prefix_config.json")
        paddle.save(self.prefix_encoder.state_dict(), f"{folder}/prefix_model_state.pdparams")


class FormersModel(Base):
    """As in PaddleFormers, its `save_pretrained` reads `sharded_state_dict`, and waits for all other ranks."""

    __module__ = "paddleformers.stand_in"

    def save_pretrained(self, folder, **ignored):
        assert paddle.distributed.get_world_size() == 1
        weights = {name: each.local_tensor for name, each in self.sharded_state_dict().items()}
        super().save_pretrained(folder, weights)
