"""The layers that all families use: the MLP, norms, embeddings and projections."""

from collections.abc import Callable

import paddle
import paddle.nn.functional as F

from paddletrainer.backend import devices
from paddletrainer.backend.gradients import is_16_bit
from paddletrainer.models import kernels
from paddletrainer.models.device_tokens import DeviceTokens
from paddletrainer.models.kernels.precision import cast, wide_dtype
from paddletrainer.models.layers.base import SpecLayer, runs
from paddletrainer.models.layers.pass_context import PassContext
from paddletrainer.models.layers.product import Recompute
from paddletrainer.models.layers.projection import Projection
from paddletrainer.models.layers.region import within
from paddletrainer.models.specs.decoder import MLPSpec
from paddletrainer.models.specs.parts import EmbeddingSpec, LinearSpec, NormSpec


@runs(MLPSpec)
class MLP(SpecLayer):
    def forward(self, x: paddle.Tensor, recompute_x: Recompute | None, context: PassContext) -> paddle.Tensor:
        up = self.up_proj(x, recompute_x)
        kept = up.detach()  # The activation keeps its input anyway, so its output is recomputed.
        return self.down_proj(self._activate(up), lambda: self._activate(kept))

    def _activate(self, up: paddle.Tensor) -> paddle.Tensor:
        activation = self.spec.activation
        if activation == "geglu":
            return kernels.geglu(up)
        return kernels.swiglu(up) if activation == "swiglu" else F.gelu(up, activation == "gelu_tanh")


@runs(NormSpec)
class Norm(SpecLayer):
    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        weights = [self.region.replicated(getattr(self, key), self.spec.per_head) for key in self.boxes]
        if self.spec.zero_centered:
            # In 16 bits, 1 + weight would round small weights away.
            return kernels.wide_rms_norm(x, cast(weights[0], wide_dtype(x.dtype)) + 1, self.spec.epsilon)
        weights = [cast(weight, x.dtype) for weight in weights]
        if self.spec.layer_norm:
            if weights[0].stop_gradient and not x.stop_gradient:
                # Paddle's CPU kernel leaves the weight out of the gradient of x, unless the weight gets one too.
                weights[0] = weights[0].clone()
                weights[0].stop_gradient = False
            return F.layer_norm(x, x.shape[-1:], *weights, self.spec.epsilon)
        return kernels.rms_norm(x, *weights, self.spec.epsilon)


@runs(EmbeddingSpec)
class Embedding(SpecLayer):
    is_tied_to_head = False

    def forward(self, tokens: DeviceTokens, name: str, dtype: paddle.dtype, feeds_head: bool = True) -> paddle.Tensor:
        """Look up the tokens' "ids" or their "positions". `feeds_head` is false if the loss may bypass the head."""
        rows = self._rows(tokens, name, dtype, feeds_head)
        return rows if self.spec.scale == 1 else rows * self.spec.scale

    def _rows(self, tokens: DeviceTokens, name: str, dtype: paddle.dtype, feeds_head: bool) -> paddle.Tensor:
        table = self.weight
        if is_16_bit(table) and paddle.is_grad_enabled() and not table.stop_gradient:
            # Paddle adds up a token's gradients in the table's dtype, which is 5% off for a frequent token in bfloat16.
            # So the tokens are looked up in a float32 copy of only the rows that they use.
            rows = self._look_up(tokens[f"distinct_{name}"], paddle.float32, sparse=False)
            return self.region.leave(cast(F.embedding(tokens[f"index_in_{name}"], rows), dtype))
        # The head's dense gradient arrives first, and a CPU can add sparse rows to it without a second table.
        sparse = self.is_tied_to_head and feeds_head and not devices.has_own_memory()
        return self.region.leave(self._look_up(tokens[name], dtype, sparse))

    def _look_up(self, indices: paddle.Tensor, dtype: paddle.dtype, sparse: bool) -> paddle.Tensor:
        """Return the rows that this rank holds, and zeros for the others."""
        if self.region.group.size == 1:
            return cast(F.embedding(indices, self.weight, sparse=sparse), dtype)
        rows, is_mine = within(indices, self.region.share(self.spec.rows))
        return cast(F.embedding(rows, self.weight, sparse=sparse), dtype) * is_mine.astype(dtype).unsqueeze(1)


@runs(LinearSpec)
class Linear(Projection):
    """A column parallel product enters the tensor parallel region, and a row parallel one leaves it."""

    spec: LinearSpec
    #: If there is an adapter, it computes the product in place of the storage.
    adapter: "Callable[[Linear, paddle.Tensor, Recompute | None], paddle.Tensor] | None" = None

    def forward(self, x: paddle.Tensor, recompute_x: Recompute | None = None) -> paddle.Tensor:
        # Beside an adapter the weight is frozen, so no product for its gradient could hide the traffic.
        if self.region.group.size > 1 and not self.adapter and devices.has_own_memory():
            y = self.storage.multiply_split(x, self.region, self.spec.row_parallel, recompute_x)
        else:
            y = self._multiply_blocking(x, recompute_x)
        if not self.spec.bias:
            return y
        bias = self.region.replicated(self.bias, inside=False) if self.spec.row_parallel else self.bias
        return y + cast(bias, y.dtype)

    def _multiply_blocking(self, x: paddle.Tensor, recompute_x: Recompute | None) -> paddle.Tensor:
        if not self.spec.row_parallel:
            x, outside = self.region.enter(x), recompute_x
            recompute_x = None if outside is None else lambda: self.region.enter(outside())
        y = self.adapter(self, x, recompute_x) if self.adapter else self.storage.multiply(x, recompute_x)
        return self.region.leave(y) if self.spec.row_parallel else y
