"""Writes the small files of torch.save that the tests read: python torch_files.py ../torch_files."""

import argparse
import sys
from collections import OrderedDict
from pathlib import Path

import torch

FOLDER = Path(sys.argv[1])
numbers = torch.arange(12.0)
state = OrderedDict(
    (f"module.{name}", tensor)
    for name, tensor in {
        "transposed": numbers[:6].view(2, 3).T,
        "slice": numbers[7::2],
        "parameter": torch.nn.Parameter(torch.tensor([0.5, -2], dtype=torch.float16)),
        "bfloat16": torch.tensor([3e38], dtype=torch.bfloat16),
        "int32": torch.tensor([-70000, 1], dtype=torch.int32),
        "count": torch.tensor(3),
        "empty": torch.zeros(0, 2),
    }.items()
)
checkpoint = {"epoch": 3, "optimizer": {"state": {0: {"step": torch.ones(1)}}, "lr": 0.1}, "state_dict": state}
torch.save(checkpoint, FOLDER / "zip.pth")
torch.save(checkpoint, FOLDER / "pickles.pth", _use_new_zipfile_serialization=False)
torch.save(state, FOLDER / "protocol_4.pth", pickle_protocol=4)
torch.save({"state_dict": state, "flags": argparse.Namespace(lr=0.1)}, FOLDER / "object.pth")
