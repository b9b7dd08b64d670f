import pytest

from paddletrainer.arguments import planning


@pytest.fixture(autouse=True)
def one_planned_process():
    """Most of these tests need no Paddle."""
    with planning(1):
        yield
