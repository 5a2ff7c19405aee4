"""Prints the weights that torch.optim.Muon gives for the case in tests/optim/subclass_test.cpp."""

from unittest import mock

import torch


def three_steps():
    places = torch.arange(6.0).reshape(3, 2)
    w = torch.sin(places).requires_grad_()
    optimizer = torch.optim.Muon([w], lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        ((w - torch.cos(places)) ** 2).sum().backward()
        optimizer.step()
    return [round(value, 6) for value in w.flatten().tolist()]


print("As it is, in BF16:", three_steps())
with mock.patch.object(torch, "bfloat16", torch.float32), mock.patch.object(torch.Tensor, "bfloat16", torch.clone):
    print("In FP32:", three_steps())
