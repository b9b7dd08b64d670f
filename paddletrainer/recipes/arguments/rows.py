"""The settings of the recipes that read rows of data."""

from dataclasses import dataclass

from paddletrainer.arguments import Settings, setting

CHAT_TEMPLATE_HELP = "A template's file, a folder that holds one, or the word none. Unset, it is the tokenizer's."


@dataclass
class RowArguments(Settings):
    """Data."""

    data_encoding: str = setting("utf-8", "The codec of the data files, such as gb18030 or utf-16.")
    data_cache: str | None = setting(None, "The folder for tokenized data. Unset, it is ~/.cache/paddletrainer/data.")
    chat_template: str | None = setting(None, CHAT_TEMPLATE_HELP)
    zero_padding: bool = setting(False, "Pack several examples into each row. Batch sizes then count packed rows.")
    greedy_zero_padding: bool = setting(False, "Pack training examples into the emptiest row, and not in file order.")
