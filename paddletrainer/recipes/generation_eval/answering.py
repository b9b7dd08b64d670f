"""Has a Trainer's model answer questions, on any layout."""

import sys
from collections.abc import Sequence
from dataclasses import replace

from paddletrainer.io.streams import is_terminal
from paddletrainer.models.generation.decoding import Decoding, prompt_seeds
from paddletrainer.models.generation.generate import Continuation, continue_prompts
from paddletrainer.monitoring.messages import open_bar
from paddletrainer.recipes.generation_eval.questions import Question
from paddletrainer.trainer import Trainer
from paddletrainer.training.model_calls import temporary_mode


def answer(trainer: Trainer, questions: Sequence[Question], decoding: Decoding) -> list[Continuation]:
    """Return the answers in the order of the questions. Every rank must call it, and the data ranks share the work."""
    engine, stop = trainer.engine, trainer.loop_internals.checkpoints.stop
    ranks = engine.topology.dataset_ranks
    size = trainer.args.per_device_eval_batch_size * ranks.size
    # A batch runs until its longest answer ends, so answers that should be equally long go together.
    order = sorted(range(len(questions)), key=lambda index: -len(questions[index].reference))
    is_silent = trainer.args.disable_tqdm or not (trainer.is_world_process_zero() and is_terminal(sys.stderr))
    own: list[tuple[int, list[int], float, bool]] = []
    with (
        temporary_mode(trainer, trainer.model, training=False),
        trainer.callback_handler.while_evaluating(engine),
        open_bar(total=len(order), desc="Generating", unit="answer", leave=False, disable=is_silent) as bar,
    ):
        for first in range(0, len(order), size):
            shared = order[first : first + size]
            mine = shared[ranks.rank :: ranks.size]
            # A rank without a question repeats another's, because the others may need its weights or its experts.
            answers = _answer_batch(trainer, questions, mine or shared[:1], decoding)
            if stop.is_interruptible:
                stop.raise_if_requested(engine.topology.world)
            own += [(index, *each) for index, each in zip(mine, answers, strict=False)]
            bar.update(len(shared))
    gathered = sorted(each for of_rank in ranks.gather_objects(own) for each in of_rank)
    return [Continuation(*fields) for _, *fields in gathered]


def _answer_batch(
    trainer: Trainer, questions: Sequence[Question], indices: list[int], decoding: Decoding
) -> list[Continuation]:
    seeded = replace(decoding, seed=prompt_seeds(trainer.args.seed, indices))
    stop, model_ranks = trainer.loop_internals.checkpoints.stop, trainer.engine.topology.model

    def is_stopped() -> bool:
        """Long answers may take more time than a scheduler leaves between its signal and the kill."""
        return stop.is_interruptible and bool(model_ranks.gather_numbers([stop.number]).any())

    prompts = [questions[index].prompt for index in indices]
    with trainer.engine.replicas.evaluation_batch(), trainer.autocast_smart_context_manager():
        return continue_prompts(trainer.model, seeded, prompts, gives_up=is_stopped)
