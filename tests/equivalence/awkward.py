"""An ordinary Layer with all that trips fleet's wrappers, and the plain loop that it must agree with."""

import functools

import numpy as np
import paddle
from paddle import nn

from paddletrainer import Trainer
from paddletrainer.parallel.recompute import recompute
from tests.equivalence.layouts import arguments, logged
from tests.toys import on

VOCABULARY, WIDTH, GLOBAL_BATCH, THAW_STEP = 37, 33, 8, 2  # odd, so that slices are padded
# A large epsilon, since with the usual one Adam cancels a wrong scale of the gradient.
SETTINGS = {"learning_rate": 0.02, "adam_epsilon": 1e-2, "weight_decay": 0.1, "lr_scheduler_type": "constant"}
CLIP = 2.85


class Awkward(nn.Layer):
    def __init__(self, branch_rank=WIDTH, seed=0):
        super().__init__()
        paddle.seed(seed)
        self.tokens, self.kinds = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(3, WIDTH, sparse=True)
        self.gain = self.create_parameter([], default_initializer=nn.initializer.Constant(1.5))
        self.twice, self.frozen, self.thawed = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.branch = nn.Sequential(nn.Linear(WIDTH, branch_rank), nn.Linear(branch_rank, WIDTH))
        self.unused = nn.Linear(WIDTH, WIDTH)
        for parameter in (*self.frozen.parameters(), *self.thawed.parameters()):
            parameter.stop_gradient = True

    def thaw(self):
        for parameter in self.thawed.parameters():
            parameter.stop_gradient = False

    def forward(self, ids, labels):
        hidden = self.tokens(ids) + self.kinds(ids % 3)
        for _ in range(2):
            hidden = hidden + recompute(self.twice, hidden).tanh()
        hidden = self.thawed(self.frozen(hidden).tanh())
        if (ids == 0).any():
            hidden = hidden + self.branch(hidden) * (ids == 0).astype(hidden.dtype).unsqueeze(-1)
        logits = self.gain * paddle.matmul(hidden, self.tokens.weight, transpose_y=True)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def make_rows():
    """Rows 0 and 23 take the branch, on different ranks. The last update has a single row."""
    ids = np.random.default_rng(0).integers(1, VOCABULARY, 33)
    ids[[0, 23]] = 0
    return [{"ids": int(each), "labels": int(each * 3 + 1) % VOCABULARY} for each in ids]


def batch(rows):
    return {key: paddle.to_tensor([row[key] for row in rows]) for key in rows[0]}


@functools.cache
def plain_run(branch_rank):
    """Whole batches, Paddle's own optimizer and clip, and no Trainer."""
    model, rows, result = Awkward(branch_rank), make_rows(), {"loss": [], "grad_norm": []}
    model.kinds._sparse = False
    biases = {parameter.name for name, parameter in model.named_parameters() if "bias" in name}
    optimizer = paddle.optimizer.AdamW(
        0.02,
        epsilon=1e-2,
        weight_decay=0.1,
        apply_decay_param_fun=lambda name: name not in biases,
        parameters=model.parameters(),
        grad_clip=nn.ClipGradByGlobalNorm(CLIP),
    )
    for step, start in enumerate(range(0, len(rows), GLOBAL_BATCH)):
        if step == THAW_STEP:
            model.thaw()
        loss = model(**batch(rows[start : start + GLOBAL_BATCH]))["loss"]
        loss.backward()
        squares = [each.grad.square().sum().item() for each in model.parameters() if each.grad is not None]
        result["loss"].append(loss.item())
        result["grad_norm"].append(sum(squares) ** 0.5)
        optimizer.step()
        optimizer.clear_grad(set_to_zero=False)
    weights = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    return result | {"weights": weights, "eval_loss": model(**batch(rows[1:6]))["loss"].item()}


def branch_rank_for(layout):
    """Under stage 3, only small parameters may be left out on some ranks."""
    return 4 if "stage3" in layout else WIDTH


def build(layout, folder, callbacks=(), kind=Trainer, model=None, **settings):
    """On a rank. Each starts with other weights, so the first rank's must win."""
    args = arguments(
        layout, folder, GLOBAL_BATCH, **(SETTINGS | {"max_grad_norm": CLIP, "num_train_epochs": 1} | settings)
    )
    model = model or Awkward(branch_rank_for(layout), seed=args.dataset_rank)
    thaw = on(step_end=lambda event: model.thaw() if event.state.global_step == THAW_STEP else None)
    rows = make_rows()
    return kind(model=model, args=args, train_dataset=rows, eval_dataset=rows[1:6], callbacks=[thaw, *callbacks])


def outcome(trainer):
    logs = {key: logged(trainer, key) for key in ("loss", "grad_norm")}
    return logs | {"weights": whole(trainer, trainer.engine.stored.weights())}


def whole(trainer, held):
    """The whole tensors from the (tensor, shard) pairs of all ranks. The owners must give each element once."""
    mine = [
        (box.name, box.whole_shape, box.offset, np.array(values))
        for tensor, shard in held.values()
        if shard.owner
        for box, values in shard.cut(tensor.astype("float64").numpy())
    ]
    tensors = {}
    for pieces in trainer.engine.topology.world.gather_objects(mine):
        for name, shape, offset, values in pieces:
            place = (*(slice(start, start + size) for start, size in zip(offset, values.shape, strict=True)), ...)
            assert np.isnan(tensors.setdefault(name, np.full(shape, np.nan))[place]).all(), f"{name} has two owners"
            tensors[name][place] = values
    assert not any(np.isnan(tensor).any() for tensor in tensors.values())
    return tensors


def assert_close(found, expected, tolerance=2e-5):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=tolerance, atol=tolerance / 10, err_msg=name)
