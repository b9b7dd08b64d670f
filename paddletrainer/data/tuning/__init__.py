"""Data for fine-tuning and preference training: rows become examples, which are packed, cached and mapped."""
