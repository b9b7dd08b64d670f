"""The commands. A recipe is a whole training job, and docs/adding-a-recipe.md shows how to write one."""

# Each name has the recipe's class and a summary. The class is given as text, so that it is imported only when used.
CATALOG = {
    "finetune": ("paddletrainer.recipes.finetune:Finetune", "fine-tune a language model, whole or with LoRA"),
    "pretrain": ("paddletrainer.recipes.pretrain:Pretrain", "pretrain a language model on token files or on text"),
    "pretrain_text": ("paddletrainer.recipes.pretrain.text:TextPretrain", "continue pretraining on rows of text"),
    "dpo": ("paddletrainer.recipes.dpo:DPO", "train a language model on pairs of preferred and rejected answers"),
    "reward": ("paddletrainer.recipes.reward:Reward", "train a reward model on the same pairs as dpo"),
}
