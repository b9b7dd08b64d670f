"""Answers for the names of `paddlenlp.trainer` and `paddleformers.trainer` that are in no `__all__` here.

Each is given under every submodule path. One that is not built can be imported, and refuses to be used.
"""

import importlib
from collections.abc import Callable
from typing import Any, NoReturn

from paddletrainer.backend import runtime
from paddletrainer.errors import UserError

_SUBMODULES = (
    "argparser compression_args integrations plugins trainer trainer_callback trainer_seq2seq trainer_utils "
    "training_args training_args_seq2seq utils"
)
_HOMES = {
    "callbacks.defaults": "DEFAULT_CALLBACKS DEFAULT_PROGRESS_CALLBACK",
    "compat.helpers": "add_start_docstrings nested_concat nested_detach nested_truncate",
    "compat.rare": """DataClass DataClassType ExplicitEnum add_end_docstrings autocast distributed_concat
        distributed_file distributed_isfile empty_device_cache get_available_reporting_integrations
        get_constant_schedule get_constant_schedule_with_warmup get_cosine_schedule_with_warmup
        get_linear_schedule_with_warmup get_polynomial_decay_schedule_with_warmup get_reporting_integration_callbacks
        is_datasets_available is_main_process is_paddle_cuda_available is_ray_available is_swanlab_available
        is_tensorboardX_available is_visualdl_available is_wandb_available log_metrics metrics_format
        numpy_pad_and_concatenate paddle_pad_and_concatenate save_metrics save_state set_random_seed should_skip_data
        split_parallel_config total_processes_number unwrap_model""",
    "monitoring.messages": "logger",
    "trainer_utils": "PREFIX_CHECKPOINT_DIR find_batch_size has_length",
    "utils.helper": "nested_numpify",
}
# Scripts name their own files with these. A checkpoint here has other files.
_FILE_NAMES = {
    "LORA_WEIGHTS_NAME": "lora_model_state.pdparams",
    "OPTIMIZER_NAME": "optimizer.pdopt",
    "PADDLE_OPTIMIZER_NAME": "optimizer.pdopt",
    "PADDLE_WEIGHTS_NAME": "model_state.pdparams",
    "SCALER_NAME": "scaler.pdparams",
    "SCHEDULER_NAME": "scheduler.pdparams",
    "TRAINING_ARGS_NAME": "training_args.bin",
}
_NOT_BUILT = {
    "The engine here reduces and synchronizes gradients and weights itself, so remove it.": """
        MoEGateSpGradSyncCallBack MoeExpertsGradScaleCallback SPGradSyncCallback broadcast_dataset_rank0_model
        broadcast_dp_optimizer broadcast_moe_optimizer fused_allreduce_gradients
        register_sequence_parallel_allreduce_hooks""",
    "Building TrainingArguments connects the processes here, so remove it.": """GroupInfo Topology
        get_tensor_model_parallel_group init_dataloader_comm_group init_nccl_config initialize_fleet
        parse_nccl_config_file""",
    "Checkpoints have another format here. Use train(resume_from_checkpoint=...) and save_model.": """
        EMAStateAssembler EMAStateAssemblerCallback HFFormatFullParamSaver download_recovery_ckpt_from_pdc
        get_fused_param_mappings init_optimizer mock_offload_optimizer recover_params_from_master_weight
        select_flex_ckpt_comm_method""",
    "It serves PaddleFormers' own layers. Remove it, or train that model with PaddleFormers' Trainer.": """
        FP8QuantWeightCallback GlobalRNGCallback InterleaveGateUpCallback InternalMedicineCallback StepFlexToken
        enable_in_dict_config""",
    "The built-in expert models update their router's bias themselves. See router_bias_update_rate.": (
        "MoECorrectionBiasAdjustCallback"
    ),
    "The loaders here fill short batches and drop unused columns themselves, so remove it.": (
        "LastBatchPaddingSampler RemoveColumnsCollator"
    ),
    "It is not a part of the Trainer. Import it from the module that defines it.": """AutoNLPCallback GPTModel
        MoELayer StandardMoERouter add_start_docstrings_to_model_forward in_auto_parallel_align_mode
        load_sharded_checkpoint obtain_optimizer_parameters_list split_inputs_sequence_dim""",
    "Auto parallel is not built. Use TrainingArguments with the parallel degrees.": "AutoTrainingArguments",
}


def lookup(module: str) -> Callable[[str], Any]:
    """Return the `__getattr__` for a module of this name."""

    def find(name: str) -> Any:
        if module == "paddletrainer" and name in _SUBMODULES.split():
            runtime.load_paddle()
            return importlib.import_module(f"{module}.{name}")
        if home := _key_of(name, _HOMES):
            runtime.load_paddle()
            return getattr(importlib.import_module(f"paddletrainer.{home}"), name)
        if cure := _key_of(name, _NOT_BUILT):
            return _refusing(name, cure)
        if name in _FILE_NAMES:
            return _FILE_NAMES[name]
        if module != "paddletrainer" and name in (package := importlib.import_module("paddletrainer")).__all__:
            return getattr(package, name)
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find


def _key_of(name: str, table: dict[str, str]) -> str | None:
    return next((key for key, names in table.items() if name in names.split()), None)


def _refusing(name: str, cure: str) -> type:
    """Return a class that fails when it, or a subclass, is called."""

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise UserError(f"paddletrainer does not have {name}. {cure}")

    return type(name, (), {"__new__": refuse, "__doc__": f"Not built. {cure}"})
