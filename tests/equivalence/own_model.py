"""A small language model as a user builds it from fleet's layers, and the plain loop that it must agree with."""

import functools
import zlib

import numpy as np
import paddle
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.fleet.utils import sequence_parallel_utils as sequence

from paddletrainer.distributed import topology

VOCABULARY, WIDTH, BLOCKS, GLOBAL_BATCH = 16, 8, 8, 8
# A large epsilon, since with the usual one Adam cancels a wrong scale of the gradient.
OPTIMIZER = {"learning_rate": 0.02, "adam_epsilon": 1e-2, "lr_scheduler_type": "constant", "max_grad_norm": 2.0}


def make_rows(count=19):
    """Of unequal lengths. The last update is short, and one row has no labels."""
    generator, rows = np.random.default_rng(0), []
    for index in range(count):
        ids = generator.integers(0, VOCABULARY, generator.integers(2, 8))
        rows.append({"input_ids": ids, "labels": np.full_like(ids, -100) if index == 9 else (ids * 3 + 1) % VOCABULARY})
    return rows


def collate(rows):
    length = -(-max(len(row["input_ids"]) for row in rows) // 2) * 2  # fleet's sequence parallel needs an even one

    def padded(key, value):
        return np.stack([np.pad(row[key], (0, length - len(row[key])), constant_values=value) for row in rows])

    return {"input_ids": padded("input_ids", 0), "labels": padded("labels", -100)}


def _is_split():
    return topology.current().tensor.size > 1


def _splits_sequence():
    return topology.current().layout.sequence_parallel


def _started(layer, name):
    """Start values that depend on `name` alone, cut to this tensor rank."""
    group = topology.current().tensor
    for suffix, parameter in layer.named_parameters():
        shape, is_split = list(parameter.shape), parameter.is_distributed
        if is_split:
            shape[parameter.split_axis] *= group.size
        whole = np.random.default_rng(zlib.crc32(f"{name}.{suffix}".encode())).normal(0, 0.3, shape)
        part = np.split(whole, group.size, parameter.split_axis)[group.rank] if is_split else whole
        parameter.set_value(part.astype(paddle.get_default_dtype()))


class Tokens(nn.Layer):
    def __init__(self):
        super().__init__()
        self.table = (meta_parallel.VocabParallelEmbedding if _is_split() else nn.Embedding)(VOCABULARY, WIDTH)
        _started(self, "tokens")

    @property
    def weight(self):
        return self.table.weight

    def forward(self, ids):
        hidden = self.table(ids.t().contiguous())  # [sequence, batch, width]
        return sequence.ScatterOp.apply(hidden) if _splits_sequence() else hidden, ids

    def logits(self, state):
        hidden = state[0]
        if _splits_sequence():
            hidden = sequence.AllGatherOp.apply(hidden)
        elif _is_split():
            hidden = mp_ops._c_identity(hidden, topology.current().tensor.native)
        logits = paddle.matmul(hidden, self.weight, transpose_y=True).transpose([1, 0, 2]).contiguous()
        return mp_ops._c_concat(logits, topology.current().tensor.native) if _is_split() else logits


class Block(nn.Layer):
    """It passes the ids on untouched, as real models pass a mask."""

    def __init__(self, index):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        if _splits_sequence():
            column, row = sequence.ColumnSequenceParallelLinear, sequence.RowSequenceParallelLinear
            for parameter in self.norm.parameters():
                sequence.mark_as_sequence_parallel_parameter(parameter)
        else:
            column, row = meta_parallel.ColumnParallelLinear, meta_parallel.RowParallelLinear
        if _is_split():
            self.up = column(WIDTH, 2 * WIDTH, has_bias=True, gather_output=False)
            self.down = row(2 * WIDTH, WIDTH, has_bias=True, input_is_parallel=True)
        else:
            self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        _started(self, index)

    def forward(self, state):
        hidden, ids = state
        return hidden + self.down(self.up(self.norm(hidden)).tanh()), ids


class CopyingBlock(Block):
    """Fleet's recompute cannot return an input as it is."""

    def forward(self, state):
        return super().forward((state[0], state[1].clone()))


def mean_loss(logits, labels):
    """NaN for a batch without labels, as a user's loss often is."""
    total = nn.functional.cross_entropy(logits, labels, ignore_index=-100, reduction="sum")
    return total / (labels >= 0).sum().astype(total.dtype)


class Whole(nn.Layer):
    """The model as an ordinary layer, under the names that the pipeline has in one process."""

    def __init__(self):
        super().__init__()
        self.shared_layers = nn.LayerDict({"tokens": Tokens()})
        for index in range(1, BLOCKS + 1):
            self.add_sublayer(str(index), Block(index))

    def forward(self, input_ids, labels=None):
        state = self.shared_layers["tokens"](input_ids)
        for index in range(1, BLOCKS + 1):
            state = getattr(self, str(index))(state)
        logits = self.shared_layers["tokens"].logits(state)
        return logits if labels is None else (mean_loss(logits, labels), logits)


def pipeline(loss_fn=mean_loss, block=Block, **options):
    here = topology.current()
    layers = [
        meta_parallel.SharedLayerDesc("tokens", Tokens),
        *(meta_parallel.LayerDesc(block, index) for index in range(1, BLOCKS + 1)),
        meta_parallel.SharedLayerDesc("tokens", Tokens, Tokens.logits),
    ]
    place = {"topology": fleet.get_hybrid_communicate_group().topology()} if here.hcg else {"num_stages": 1}
    options = {"num_virtual_pipeline_stages": here.layout.virtual_stages, "seg_method": "layer:Block"} | options
    return meta_parallel.PipelineLayer(layers, loss_fn=loss_fn, **place, **options)


def freeze(model, prefixes):
    for name, parameter in model.named_parameters():
        if name.startswith(prefixes):
            parameter.stop_gradient = True


@functools.cache
def plain_run(frozen=(), epochs=2):
    """Whole batches, Paddle's own optimizer and clip, and no Trainer. Returns the logs, weights and predictions."""
    model, rows, losses, norms = Whole(), make_rows(), [], []
    freeze(model, frozen)
    clip = nn.ClipGradByGlobalNorm(OPTIMIZER["max_grad_norm"])
    optimizer = paddle.optimizer.Adam(0.02, epsilon=1e-2, parameters=model.parameters(), grad_clip=clip)
    for start in list(range(0, len(rows), GLOBAL_BATCH)) * epochs:
        loss, _ = model(*map(paddle.to_tensor, collate(rows[start : start + GLOBAL_BATCH]).values()))
        loss.backward()
        losses.append(loss.item())
        norms.append(
            sum(each.grad.square().sum().item() for each in model.parameters() if each.grad is not None) ** 0.5
        )
        optimizer.step()
        optimizer.clear_grad()
    loss, logits = model(*map(paddle.to_tensor, collate(rows[:7]).values()))
    weights = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    return {"loss": losses, "grad_norm": norms, "weights": weights, "eval_loss": loss.item(), "logits": logits.numpy()}
