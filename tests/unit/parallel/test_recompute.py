import paddle
import pytest

from paddletrainer.parallel.recompute import recompute


class Block(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear, self.calls = paddle.nn.Linear(4, 4), 0

    def forward(self, ids, x, options):
        self.calls += 1
        return paddle.nn.functional.dropout(self.linear(x).tanh(), options["rate"]) * ids.astype("float32")


def gradients(call, frozen_input):
    paddle.seed(0)
    block, x = Block(), paddle.to_tensor(paddle.randn([8, 4]), stop_gradient=frozen_input)
    call(block, paddle.arange(4), x, {"rate": 0.5}).sum().backward()
    return block.linear.weight.grad.tolist(), None if x.grad is None else x.grad.tolist(), block.calls


@pytest.mark.parametrize("frozen_input", [False, True])
def test_gradients_are_those_of_the_plain_call(frozen_input):
    *plain, _ = gradients(lambda block, *args: block(*args), frozen_input)
    assert gradients(recompute, frozen_input) == (*plain, 2)


def test_a_frozen_block_after_a_frozen_input_stays_out_of_the_backward_pass():
    block = Block()
    for parameter in block.parameters():
        parameter.stop_gradient = True
    assert recompute(block.forward, paddle.arange(4), paddle.ones([1, 4]), {"rate": 0.0}).stop_gradient
