"""Evaluation by generation: the model answers the prompts of the evaluation rows, and metrics score its answers."""
