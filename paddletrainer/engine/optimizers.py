"""Any number of optimizers and schedules, stepped as one."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Set
from contextlib import ExitStack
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
        self._with_closure = [member for member in self.members if _needs_closure(member)]
        self.needs_closure = bool(self._with_closure)
        # Closures come last, because they overwrite the gradients.
        self._order = sorted(self.members, key=self._with_closure.__contains__)
        self._outline: list[Any] | None = None
        self.refresh()

    def refresh(self) -> None:
        """Read the optimizers' parameters and clips again, if a callback has added a group or set another clip."""
        outline = [(len(group["params"]), group.get("grad_clip")) for each in self.members for group in _groups(each)]
        if outline == self._outline:
            return
        self._outline = outline
        self._all: dict[str, paddle.Tensor] = {}
        self._held: dict[int, dict[str, paddle.Tensor]] = {}
        for member in self.members:
            held = {self._name(parameter): parameter for group in _groups(member) for parameter in group["params"]}
            if twice := sorted(held.keys() & self._all.keys()):
                raise UserError(f"Two optimizers hold {', '.join(twice)}. Give each parameter to one of them.")
            self._held[id(member)] = held
            self._all |= held
        self.clips = self._find_clips()

    def parameters(self, member: Any = None) -> dict[str, paddle.Tensor]:
        """What `member`, or else any optimizer, holds, by dotted name."""
        return self._all if member is None else self._held[id(member)]

    def step(
        self,
        active: Set[str],
        stand_ins: Mapping[str, paddle.Tensor],
        closure: Callable[[], paddle.Tensor] | None = None,
    ) -> None:
        """Update the `active` parameters or their stand-ins, whose gradients are clipped already, and no others."""
        for member in self._order:
            held = self.parameters(member)
            if active.isdisjoint(held):
                continue
            with ExitStack() as undo:
                if stand_ins:
                    _swap(member, {id(held[name]): each for name, each in stand_ins.items() if name in held}, undo)
                if member in self._with_closure:
                    member.step(closure)
                    continue
                if isinstance(member, paddle.optimizer.AdamW):  # its kernel misreads a sparse gradient, and may crash
                    for parameter in held.values():
                        make_dense(parameter)
                _hide((stand_ins.get(name, held[name]) for name in held.keys() - active), undo)
                _suspend_clips(member, undo)
                _raise_to_floor(member, held.values(), undo)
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

    def _find_clips(self) -> list[Clip]:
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


def _swap(optimizer: Any, others: Mapping[int, paddle.Tensor], undo: ExitStack) -> None:
    """Replace parameters, given by id, inside the optimizer's own lists, which several of its attributes share."""
    for group in _groups(optimizer):
        live = group["params"]
        undo.callback(live.__setitem__, slice(None), list(live))
        live[:] = [others.get(id(parameter), parameter) for parameter in live]


def _hide(parameters: Iterable[paddle.Tensor], undo: ExitStack) -> None:
    """An optimizer would take a zeroed gradient for a real one."""
    for parameter in parameters:
        if not parameter.stop_gradient:
            parameter.stop_gradient = True
            undo.callback(setattr, parameter, "stop_gradient", False)


def _suspend_clips(optimizer: Any, undo: ExitStack) -> None:
    undo.callback(setattr, optimizer, "_grad_clip", optimizer._grad_clip)
    optimizer._grad_clip = None
    for group in _groups(optimizer):
        if (rule := group.get("grad_clip")) is not None:
            group["grad_clip"] = None
            undo.callback(group.update, grad_clip=rule)


def _raise_to_floor(optimizer: Any, parameters: Iterable[paddle.Tensor], undo: ExitStack) -> None:
    """Raise the factors of parameters whose own rate would be below min_lr. A factor of 0 means off, and stays."""
    if floor := getattr(schedule_of(optimizer), "floor", 0.0):
        lowest = floor / optimizer.get_lr()
        for parameter in parameters:
            factor = parameter.optimize_attr.get("learning_rate", 1.0)
            if 0 < factor < lowest:
                parameter.optimize_attr["learning_rate"] = lowest
                undo.callback(parameter.optimize_attr.update, learning_rate=factor)
