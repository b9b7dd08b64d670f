"""The recipes under the names of PaddleNLP's scripts, with example configs and a demo."""
