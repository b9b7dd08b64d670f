"""Token files written straight from the format's description, without the product's writer."""

import struct
from pathlib import Path

import numpy as np

CODES = ["uint8", "int8", "int16", "int32", "int64", "float64", "float32", "uint16", "uint32", "uint64"]


def write_pair(prefix, sequences, dtype="uint16"):
    lengths = np.array([len(sequence) for sequence in sequences], "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, CODES.index(dtype) + 1, len(lengths), len(lengths) + 1)
    documents = np.arange(len(lengths) + 1, dtype="<i8")
    Path(f"{prefix}.idx").write_bytes(header + lengths.tobytes() + offsets.tobytes() + documents.tobytes())
    Path(f"{prefix}.bin").write_bytes(np.concatenate(sequences).astype(dtype).tobytes())
    return str(prefix)


def counting_sequences(lengths, first=0):
    """Sequences whose tokens count upwards, so that each token says where it lies."""
    return np.split(np.arange(first, first + sum(lengths)), np.cumsum(lengths)[:-1])


def sequences_of(file):
    return [file.tokens[file.start(i) : file.start(i + 1)].tolist() for i in range(len(file.lengths))]
