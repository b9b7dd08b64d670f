# A config in the form of PaddleFormers: paddletrainer train llm/config/paddleformers_laptop.yaml
stage: SFT
fine_tuning: lora
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
compute_type: float32

train_dataset_path: llm/data/orders/train.json
eval_dataset_path: llm/data/orders/dev.json
max_seq_len: 256

do_train: true
do_eval: true
num_train_epochs: 1
per_device_train_batch_size: 4
learning_rate: 2.0e-3
warmup_steps: 2

output_dir: checkpoints/paddleformers_laptop
logging_steps: 5
evaluation_strategy: epoch
save_strategy: no
