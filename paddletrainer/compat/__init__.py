"""What exists only so that scripts written for PaddleNLP run. The core never imports it.

`paths` is on the package's `__path__`, so its files are the modules `paddletrainer.trainer_utils` and so on.
"""
