"""Any number of optimizers and schedules, stepped as one."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import paddle
from paddle.optimizer.lr import LRScheduler, ReduceOnPlateau

from paddletrainer.engine.clipping import Clip, SharedClip
from paddletrainer.engine.gradients import make_dense
from paddletrainer.errors import UserError

__all__ = ["Optimizers", "as_list", "rate_of", "schedule_of"]


class Optimizers:
    """`optimizer` and `schedule` are each one object or a list. A list of optimizers shares one clip."""

    def __init__(self, optimizer: Any, schedule: Any, named: Mapping[str, paddle.Tensor], max_grad_norm: float) -> None:
        self.members: list[paddle.optimizer.Optimizer] = as_list(optimizer)
        schedules = as_list(schedule) + as_list([schedule_of(member) for member in self.members])
        self.schedules: list[LRScheduler] = list({id(each): each for each in schedules}.values())
        self._names = {id(parameter): name for name, parameter in named.items()}
        self._are_several = isinstance(optimizer, list | tuple)
        self._shared_limit = max_grad_norm
        self._takes_closure = [_needs_closure(member) for member in self.members]
        self._check_disjoint()

    @property
    def needs_closure(self) -> bool:
        return any(self._takes_closure)

    def parameters(self, member: Any = None) -> dict[str, paddle.Tensor]:
        """What `member`, or else any optimizer, holds, by dotted name."""
        members = self.members if member is None else [member]
        return {self._name(held): held for each in members for group in _groups(each) for held in group["params"]}

    def clips(self) -> list[Clip]:
        """Each optimizer's own clips. Those that are shared and have the same limit are one."""
        own: list[Clip] = []
        shared: dict[float, Clip] = {}
        for index, member in enumerate(self.members):
            for place, group in enumerate(_groups(member)):
                rule = group.get("grad_clip")
                if rule is None and self._are_several and self._shared_limit > 0:
                    rule = SharedClip(self._shared_limit)
                if rule is None:
                    continue
                names = [self._name(each) for each in group["params"] if getattr(each, "need_clip", True)]
                clip = Clip(f"{index}.{place}", rule, names)
                if clip.limit is not None and (self._are_several or isinstance(rule, SharedClip)):
                    shared.setdefault(clip.limit, Clip(f"shared {clip.limit}", rule, [])).names += names
                else:
                    own.append(clip)
        return [*shared.values(), *own]

    def step(
        self,
        active: Set[str],
        stand_ins: Mapping[str, paddle.Tensor],
        closure: Callable[[], paddle.Tensor] | None = None,
    ) -> None:
        """Update the `active` parameters or their stand-ins, whose gradients are clipped already, and no others."""
        # Closures come last, because they overwrite the gradients.
        for takes_closure, member in sorted(zip(self._takes_closure, self.members, strict=True), key=lambda x: x[0]):
            parameters = self.parameters(member)
            if active.isdisjoint(parameters):
                continue
            if isinstance(member, paddle.optimizer.AdamW):  # its kernel misreads a sparse gradient, and may crash
                for parameter in parameters.values():
                    make_dense(parameter)
            swaps = {id(parameters[name]): other for name, other in stand_ins.items() if name in parameters}
            with _swapped(member, swaps) if swaps else nullcontext():
                if takes_closure:
                    member.step(closure)
                    continue
                idle = [stand_ins.get(name, held) for name, held in parameters.items() if name not in active]
                with _without_clips(member), _frozen(idle), _floored(member, parameters):
                    member.step()

    def advance_schedules(self) -> None:
        for schedule in self.schedules:
            if not isinstance(schedule, ReduceOnPlateau):
                schedule.step()

    def report_score(self, score: float) -> None:
        """Move the schedules that follow an evaluation and not the updates."""
        for schedule in self.schedules:
            if isinstance(schedule, ReduceOnPlateau):
                schedule.step(score)

    def clear(self, release: bool) -> None:
        for member in self.members:
            if member._parameter_list:  # Paddle indexes into an empty list
                member.clear_grad(set_to_zero=False) if release else member.clear_grad()

    def _name(self, parameter: paddle.Tensor) -> str:
        return self._names.setdefault(id(parameter), f"outside_model.{len(self._names)}")

    def _check_disjoint(self) -> None:
        seen: set[str] = set()
        for member in self.members:
            names = self.parameters(member).keys()
            if twice := sorted(seen & names):
                raise UserError(f"Two optimizers hold {', '.join(twice)}. Give each parameter to one of them.")
            seen |= names


def as_list(one_or_several: Any) -> list[Any]:
    several = one_or_several if isinstance(one_or_several, list | tuple) else [one_or_several]
    return [each for each in several if each is not None]


def schedule_of(optimizer: Any) -> LRScheduler | None:
    rate = getattr(optimizer, "_learning_rate", None)
    return rate if isinstance(rate, LRScheduler) else None


def rate_of(optimizer: Any) -> float:
    # LBFGS keeps its rate apart, and its get_lr always says 1.
    return float(optimizer.learning_rate if isinstance(optimizer, paddle.optimizer.LBFGS) else optimizer.get_lr())


def _needs_closure(optimizer: Any) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and (closure.default is closure.empty or isinstance(optimizer, paddle.optimizer.LBFGS))


def _groups(optimizer: Any) -> list[dict[str, Any]]:
    held = optimizer._param_groups or []
    return held if held and isinstance(held[0], dict) else [{"params": held, "grad_clip": optimizer._grad_clip}]


@contextmanager
def _without_clips(optimizer: Any) -> Iterator[None]:
    groups = _groups(optimizer)
    own, of_groups = optimizer._grad_clip, [group.get("grad_clip") for group in groups]
    optimizer._grad_clip = None
    for group in groups:
        group["grad_clip"] = None
    try:
        yield
    finally:
        optimizer._grad_clip = own
        for group, rule in zip(groups, of_groups, strict=True):
            group["grad_clip"] = rule


@contextmanager
def _swapped(optimizer: Any, others: Mapping[int, paddle.Tensor]) -> Iterator[None]:
    """Replace parameters, given by id, inside the optimizer's own lists, which several of its attributes share."""
    lists = [(group["params"], list(group["params"])) for group in _groups(optimizer)]
    for live, own in lists:
        live[:] = [others.get(id(parameter), parameter) for parameter in own]
    try:
        yield
    finally:
        for live, own in lists:
            live[:] = own


@contextmanager
def _frozen(parameters: list[paddle.Tensor]) -> Iterator[None]:
    """Hide parameters from an optimizer, which would take a zeroed gradient for a real one."""
    parameters = [parameter for parameter in parameters if not parameter.stop_gradient]
    for parameter in parameters:
        parameter.stop_gradient = True
    try:
        yield
    finally:
        for parameter in parameters:
            parameter.stop_gradient = False


def _floored(optimizer: Any, parameters: Mapping[str, paddle.Tensor]) -> ExitStack:
    """Raise the factors of parameters whose own rate would be below min_lr. A factor of 0 means off, and stays."""
    undo = ExitStack()
    if floor := getattr(schedule_of(optimizer), "floor", 0.0):
        lowest = floor / optimizer.get_lr()
        for parameter in parameters.values():
            factor = parameter.optimize_attr.get("learning_rate", 1.0)
            if 0 < factor < lowest:
                parameter.optimize_attr["learning_rate"] = lowest
                undo.callback(parameter.optimize_attr.update, learning_rate=factor)
    return undo
