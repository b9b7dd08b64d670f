import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddletrainer import UserError, get_scheduler
from tests.toys import Line, build, line_rows, logged, on


def rates(count, *arguments, **keywords):
    schedule, found = get_scheduler(*arguments, **keywords), []
    for _ in range(count):
        found.append(schedule())
        schedule.step()
    return found


@pytest.mark.parametrize(
    ("name", "keywords", "expected"),
    [
        ("linear", {}, [0, 0.5, 1, 0.875, 0.75, 0.625, 0.5, 0.375, 0.25, 0.125, 0, 0]),
        ("cosine", {}, [0, 0.5, *((1 + math.cos(math.pi * step / 8)) / 2 for step in range(9)), 0]),
        ("constant", {}, [1] * 12),
        ("constant_with_warmup", {}, [0, 0.5, *[1] * 10]),
        ("polynomial", {"power": 2, "lr_end": 0.2}, [0, 0.5, *(0.2 + 0.8 * (1 - s / 8) ** 2 for s in range(9)), 0.2]),
        ("inverse_sqrt", {}, [0, 0.5, *(math.sqrt(2 / step) for step in range(2, 12))]),
        ("warmup_stable_decay", {"decay_ratio": 0.4}, [0, 0.5, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25, 0, 0]),
        ("linear", {"min_lr": 0.2}, [0, 0.5, 1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.2]),
    ],
)
def test_ten_steps_with_two_of_warm_up(name, keywords, expected):
    assert rates(12, name, 1.0, 2, 10, **keywords) == pytest.approx(expected, abs=1e-12)


@given(
    name=st.sampled_from(["linear", "cosine", "warmup_stable_decay"]),
    warmup=st.integers(0, 12),
    total=st.integers(1, 12),
    min_lr=st.sampled_from([0.0, 3e-5]),
)
def test_a_decay_ends_exactly_at_its_floor_and_stays(name, warmup, total, min_lr):
    found = rates(3 * total, name, 7e-4, warmup, total, min_lr=min_lr)
    assert set(found[total:]) == {min_lr}
    assert all(min_lr <= rate <= 7e-4 for rate in found[warmup:])


@pytest.mark.parametrize(
    ("arguments", "keywords", "named"),
    [
        (("linear", 1.0), {}, "num_warmup_steps"),
        (("linear", 1.0, 0), {}, "num_training_steps"),
        (("cosine", 1.0, 0, 5), {"min_lr": 2.0}, "min_lr"),
        (("polynomial", 1.0, 0, 5), {"lr_end": 2.0}, "lr_end"),
    ],
)
def test_a_schedule_that_cannot_be_built_names_the_cause(arguments, keywords, named):
    with pytest.raises(UserError, match=named):
        get_scheduler(*arguments, **keywords)


@pytest.mark.parametrize("accumulation", [1, 3])
@pytest.mark.parametrize("warmup", [{"warmup_steps": 4}, {"warmup_ratio": 0.55}])
def test_the_logged_rate_is_the_applied_one_and_moves_once_a_step(tmp_path, accumulation, warmup):
    applied = []
    note = on(optimizer_begin=lambda event: applied.append(event.optimizer.get_lr()))
    settings = {"learning_rate": 0.1, "max_steps": 8, "gradient_accumulation_steps": accumulation, **warmup}
    trainer = build(tmp_path, Line(), line_rows(7), callbacks=[note], **settings)
    trainer.train()
    assert logged(trainer, "learning_rate") == applied
    assert applied == pytest.approx([0, 0.025, 0.05, 0.075, 0.1, 0.075, 0.05, 0.025])
    assert trainer.optimizer.get_lr() == 0
