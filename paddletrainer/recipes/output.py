"""What `output_dir` holds already: which checkpoint a run resumes, and whether the run may write there."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from pathlib import Path

from paddletrainer.checkpoint import folders, names, paddlenlp_files
from paddletrainer.checkpoint.manifest import is_checkpoint
from paddletrainer.checkpoint.restarting import resume_own_run
from paddletrainer.errors import UserError
from paddletrainer.io.json_file import read_json
from paddletrainer.models.lora.adapter_files import is_adapter
from paddletrainer.monitoring.messages import notice
from paddletrainer.recipes.arguments import RecipeArguments
from paddletrainer.recipes.final_model import FinishedRun, finished_run, weight_files

_MODEL_FILES = ("model.safetensors*", "model-*-of-*.safetensors", "model_state*", "config.json")
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "lora_config.json")
# A command that changes one of these asks for another run. The model and the data are compared by the run's record.
_SAME_RUN = ("max_steps", "num_train_epochs", "learning_rate", "seed", "resume_from_checkpoint", "do_eval")
# A resume says which of these have changed.
_SHAPE_UPDATES = (
    *("max_steps", "num_train_epochs", "seed", "optim", "weight_decay", "max_grad_norm"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "learning_rate", "lr_scheduler_type", "warmup_steps", "warmup_ratio"),
)


class RunFolder:
    """Each answer is looked up once, so all parts of a recipe agree on it."""

    def __init__(self, args: RecipeArguments) -> None:
        self.args, self.path = args, Path(args.output_dir)
        resume_own_run(args)

    @cached_property
    def resumes_newest(self) -> bool:
        """Whether the run is to resume the folder's newest checkpoint, and the folder has any, damaged or not."""
        named = self.args.resume_from_checkpoint
        is_asked = named is True or (self.args.do_train and not named and not self.args.overwrite_output_dir)
        return is_asked and bool(folders.all_checkpoints(self.path))

    @cached_property
    def checkpoint(self) -> Path | None:
        """The folder whose weights the Trainer will load, if there is one."""
        args = self.args
        if self.resumes_newest:
            weights_only = args.ignore_load_lr_and_optim or not args.do_train
            return folders.last_complete(
                self.path, names.is_needed_to_load if weights_only else names.is_needed_to_resume
            )
        named = args.resume_from_checkpoint
        return Path(named).expanduser() if named and named is not True else None

    def resume_point(self) -> str | bool | None:
        """Return the Trainer's `resume_from_checkpoint`, and tell the user if they have not asked for it."""
        if self.resumes_newest and not self.args.resume_from_checkpoint:
            notice(f"Going on from the last checkpoint in {self.path}. To start afresh, set overwrite_output_dir.")
        if self.continues_run and (changes := self.changed_settings()):
            notice(f"The run's settings have changed, which affects only the updates still to come: {changes}.")
        # With True in place of a folder, the Trainer may skip a checkpoint that turns out to be damaged.
        return self.resumes_newest or self.args.resume_from_checkpoint

    def changed_settings(self) -> str:
        """Describe how the settings of the updates differ from those of `checkpoint`. It is empty if they do not."""
        before, now = {}, self.args.to_dict()
        if self.checkpoint:
            with suppress(UserError):  # The Trainer reports a damaged checkpoint.
                before = read_json(self.checkpoint / names.ARGUMENTS)
        changed = (name for name in _SHAPE_UPDATES if before.get(name, now[name]) != now[name])
        return "; ".join(f"{name} was {before[name]} and is now {now[name]}" for name in changed)

    @property
    def continues_run(self) -> bool:
        """Whether `checkpoint` gives the run its progress. If not, it gives at most the weights for step 0."""
        folder = None if self.args.ignore_load_lr_and_optim else self.checkpoint
        return folder is not None and (is_checkpoint(folder) or paddlenlp_files.is_run(folder))

    @cached_property
    def unevaluated_run(self) -> FinishedRun | None:
        """This same run, if it was stopped in its final evaluation and has no checkpoint to resume."""
        if not self.args.do_train or self.args.overwrite_output_dir or folders.all_checkpoints(self.path):
            return None
        run, now = finished_run(self.path), self.args.to_dict()
        return run if run and run.lacks_evaluation and all(run.args.get(key) == now[key] for key in _SAME_RUN) else None

    def is_resumed(self, folder: str | Path) -> bool:
        return self.checkpoint is not None and self.checkpoint.resolve() == Path(folder).expanduser().resolve()

    def other_kind_files(self, saves_adapter: bool) -> list[Path]:
        """Return a whole model's files if the run saves an adapter, and the reverse. A folder with both is misread."""
        files = [file for name in (_MODEL_FILES if saves_adapter else _ADAPTER_FILES) for file in self.path.glob(name)]
        return [] if files == [self.path / "config.json"] else files  # That file alone may be the run's own config.

    def problems(self, starts: set[Path], saves_adapter: bool) -> Iterator[str]:
        """Yield the reasons not to run here. `starts` are the resolved folders of the starting model and adapter."""
        args, named = self.args, f"output_dir is {self.args.output_dir!r}"
        if file := next((path for path in (self.path, *self.path.parents) if path.is_file()), None):
            yield f"{named}, but {file} is a file. Name a folder."
        if not args.do_train:
            return
        if self.path.resolve() in starts:
            yield f"{named}, the model's own folder or its adapter's, which would be overwritten. Name another."
        elif self.resumes_newest and not self.checkpoint:
            yield folders.all_damaged_message(self.path)
        elif args.benchmark:
            return
        elif not args.overwrite_output_dir and (held := self._protected_model(saves_adapter)):
            yield f"{named}, which holds {held}. Name another, or set overwrite_output_dir."
        elif args.overwrite_output_dir and (lost := starts & self._displaced_folders()):
            yield (
                f"The run starts from {min(lost)}, which overwrite_output_dir would move away or replace. "
                "Name another output_dir, or copy that folder elsewhere and start from the copy."
            )

    def _protected_model(self, saves_adapter: bool) -> str | None:
        """Describe a final model that this run may not replace. Only a resume of its own folder may do that."""
        checkpoint = self.checkpoint
        is_own = checkpoint is not None and folders.lies_in(checkpoint, self.path)
        # A checkpoint of this run's own kind shows that an overwrite has already replaced the other model.
        is_same_kind = checkpoint is not None and is_own and is_adapter(checkpoint) == saves_adapter
        if self.other_kind_files(saves_adapter) and not is_same_kind:
            held, saved = ("a whole model", "an adapter") if saves_adapter else ("an adapter", "a whole model")
            return f"{held}, and this run saves {saved}"
        if not weight_files(self.path) or self.unevaluated_run:
            return None
        if checkpoint is None:
            return "a finished model, and no checkpoint from which its run could go on"
        if not is_own:
            return f"a finished model, and {checkpoint} in resume_from_checkpoint is not one of its checkpoints"
        return None if self.continues_run else "a finished model, and ignore_load_lr_and_optim starts a new run"

    def _displaced_folders(self) -> set[Path]:
        """Return the checkpoints that an overwrite moves into the archive, and those that they replace there."""
        found = folders.all_checkpoints(self.path)
        moved = takewhile(lambda path: not (self.continues_run and self.is_resumed(path)), found)
        return {place.resolve() for path in moved for place in (path, self.path / names.OVERWRITTEN / path.name)}
