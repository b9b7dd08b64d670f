"""Rows from data files as people save them, one at a time, each with its file and line."""

from paddletrainer.data.records.files import data_files, read_records, split_files
from paddletrainer.data.records.record import Record
from paddletrainer.data.records.text import MAX_ROW_CHARACTERS, numbered_lines, open_text

__all__ = ["MAX_ROW_CHARACTERS", "Record", "data_files", "numbered_lines", "open_text", "read_records", "split_files"]
