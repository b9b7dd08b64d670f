"""The names that other tools give to our settings."""

from collections.abc import Collection

# PaddleFormers' names are accepted, and so is `eval_strategy`, which transformers has only renamed.
# One applies if a target is a field and the name itself is not.
_RENAMES = {
    "tensor_model_parallel_size": ("tensor_parallel_degree",),
    "pipeline_model_parallel_size": ("pipeline_parallel_degree",),
    "sharding_parallel_size": ("sharding_parallel_degree",),
    "sep_parallel_size": ("sep_parallel_degree",),
    "context_parallel_size": ("context_parallel_degree",),
    "expert_model_parallel_size": ("expert_parallel_degree",),
    "expert_tensor_model_parallel_size": ("expert_tensor_parallel_degree",),
    "virtual_pipeline_model_parallel_size": ("virtual_pp_degree",),
    "data_parallel_size": ("data_parallel_degree",),
    "moe_use_aux_free_update_coef": ("router_bias_update_rate",),
    "apply_rope_fusion": ("use_fused_rope",),
    "max_seq_len": ("max_length", "max_seq_length"),
    "packing": ("zero_padding",),
    "greedy_intokens": ("greedy_zero_padding",),
    "model_revision": ("revision",),
    "eval_dataset_path": ("dev_dataset_path",),
    "eval_strategy": ("evaluation_strategy",),
}

# The names of transformers, TRL, LLaMA-Factory, ms-swift and Megatron are suggested but never accepted, because their
# values may have another form. Each key lists our settings, and the first one that the command implements is suggested.
_OTHER_NAMES = {
    "model_name_or_path": "model model_name model_path model_id model_dir base_model pretrained_model_name_or_path",
    "tokenizer_name_or_path": "tokenizer tokenizer_name tokenizer_path tokenizer_model",
    "chat_template": "template chat_template_path",
    "dataset_name_or_path train_dataset_path input_dir": """dataset datasets dataset_name dataset_path dataset_dir
        dataset_name_or_path data data_path data_dir data_files input_dir""",
    "train_dataset_path input_dir": "train_file train_data train_path train_dataset train_data_path",
    "dev_dataset_path": "validation_file eval_file dev_file eval_dataset val_dataset val_dataset_path eval_data_path",
    "test_dataset_path": "test_file test_dataset",
    "train_dataset_prob": "interleave_probs interleave_prob",
    "dev_share": "val_size val_set_size split_dataset_ratio validation_split_percentage",
    "max_train_samples": "max_samples",
    "rename_columns": "columns text_column_name",
    "dataset_num_proc": "preprocessing_num_workers dataset_processes",
    "data_encoding": "encoding",
    "data_cache": "data_cache_path tokenized_path",
    "max_length max_seq_len max_seq_length": """max_length max_seq_length max_seq_len cutoff_len model_max_length
        block_size seq_length seq_len sequence_len context_length""",
    "src_length max_prompt_len": "src_length max_prompt_len max_prompt_length max_source_length",
    "zero_padding": "neat_packing sample_packing",
    "output_dir": "output out_dir output_path save_dir checkpoint_dir",
    "per_device_train_batch_size": """batch_size train_batch_size micro_batch_size per_gpu_train_batch_size
        per_device_batch_size""",
    "per_device_eval_batch_size": "eval_batch_size per_gpu_eval_batch_size",
    "gradient_accumulation_steps": "accumulation_steps accumulate_steps accumulate_grad_batches grad_accum",
    "num_train_epochs": "epoch epochs num_epochs n_epochs max_epochs train_epochs",
    "max_steps": "train_iters max_iters train_steps num_train_steps max_train_steps total_steps",
    "learning_rate": "lr max_lr",
    "min_learning_rate min_lr": "min_learning_rate",
    "lr_scheduler_type": "scheduler scheduler_type lr_scheduler lr_schedule lr_decay_style",
    "warmup_steps": "lr_warmup_iters lr_warmup_steps warmup_iters",
    "warmup_ratio": "lr_warmup_fraction warmup_proportion warmup_rate",
    "decay_steps": "lr_decay_iters lr_decay_steps",
    "optim": "optimizer",
    "adam_beta1": "beta1",
    "adam_beta2": "beta2",
    "max_grad_norm": "clip_grad grad_clip gradient_clipping gradient_clip_val clip_grad_norm",
    "seed": "data_seed",
    "bf16": "bfloat16 pure_bf16",
    "fp16": "float16",
    "device": "use_cpu",
    "recompute": "gradient_checkpointing activation_checkpointing recompute_activations",
    "sharding": "deepspeed fsdp zero_stage sharding_stage",
    "tensor_parallel_degree": "tensor_parallel tensor_parallel_size tp_size tp_degree tp",
    "pipeline_parallel_degree": "pipeline_parallel pipeline_parallel_size pp_size pp_degree pp",
    "dataloader_num_workers": "num_workers",
    "dataloader_drop_last": "drop_last",
    "dataloader_shuffle": "shuffle train_dataloader_shuffle dataset_shuffle",
    "logging_steps": "log_interval log_every",
    "evaluation_strategy": "evaluate_strategy",
    "eval_steps": "eval_interval",
    "metric_for_best_model": "best_metric",
    "save_total_limit": "save_limit",
    "do_predict": "do_test",
    "num_hidden_layers": "num_layers",
    "save_steps": "save_interval checkpointing_steps",
    "resume_from_checkpoint": "resume",
    "ignore_save_lr_and_optim": "save_only_model no_save_optim",
    "ignore_load_lr_and_optim": "resume_only_model no_load_optim",
    "count_trained_tokens": "include_num_input_tokens_seen",
    "hidden_dropout_prob": "hidden_dropout",
    "attention_probs_dropout_prob": "attention_dropout",
    "router_aux_loss_coef": "moe_aux_loss_coef moe_aux_loss_coeff moe_aux_loss_lambda aux_loss_alpha",
    "lora": "use_peft finetuning_type fine_tuning train_type tuner_type",
    "lora_rank": "lora_r lora_dim",
    "target_modules": "lora_target lora_target_modules",
    "modules_to_save": "additional_target lora_modules_to_save trainable_modules",
    "additional_special_tokens": "add_special_tokens new_special_tokens",
    "new_tokens": "add_tokens",
    "lora_path": "adapter_name_or_path adapter_path adapters",
    "lora_plus_scale": "loraplus_lr_ratio lorap_lr_ratio",
    "pissa": "pissa_init",
    "beta": "pref_beta dpo_beta",
    "loss_type": "pref_loss dpo_loss_type",
    "label_smoothing": "dpo_label_smoothing",
    "sft_loss_ratio": "pref_ftx rpo_alpha",
    # These look like one of our settings, and mean something else.
    "": "devices num_devices pad_token lora_ga loraplus loss_scale",
}

FOREIGN_KEYS = {name: tuple(ours.split()) for ours, names in _OTHER_NAMES.items() for name in names.split()}


# The keys of transformers and TRL that have no setting here, and what to do about them.
_CURES = {
    "assistant_only_loss completion_only_loss": (
        "Only replies are trained, so remove it. To train on whole texts, give rows of text and set autoregressive."
    ),
    "push_to_hub hub_model_id hub_strategy hub_token hub_private_repo": (
        "Nothing is uploaded. Remove it, and upload output_dir with `hf upload`."
    ),
    "precompute_ref_log_probs precompute_ref_batch_size": "The reference always scores the pairs first, so remove it.",
    "disable_dropout": "DPO and reward models always train without dropout, so remove it.",
    "gradient_checkpointing_kwargs": "Remove it, and set recompute.",
    "use_liger_kernel torch_compile tf32 dataloader_pin_memory": "It tunes the speed of PyTorch, so remove it.",
    "group_by_length packing_strategy": "Remove it. zero_padding packs rows, and greedy_zero_padding packs tighter.",
    "eval_on_start": "Remove it, and call evaluate() before train(), or run without do_train first.",
}
FOREIGN_CURES = {name: cure for names, cure in _CURES.items() for name in names.split()}


def own_name(name: str, known: Collection[str]) -> str | None:
    """Return the one among `known` that `name` stands for, if any."""
    return next((candidate for candidate in (name, *_RENAMES.get(name, ())) if candidate in known), None)


def aliases(known: Collection[str]) -> dict[str, str]:
    """Return each rename that applies among `known`, with the name that it stands for."""
    return {alias: name for alias in _RENAMES if alias not in known and (name := own_name(alias, known))}
