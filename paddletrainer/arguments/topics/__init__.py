"""The fields of `TrainingArguments`, one dataclass to a topic."""
