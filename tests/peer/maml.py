"""Prints the meta-gradient that tests/nn/functional_test.cpp expects: python maml.py."""

import torch
from torch import nn
from torch.func import functional_call


def wave(shape, speed):
    return torch.sin(speed * torch.arange(torch.Size(shape).numel(), dtype=torch.float64) + 1).reshape(shape)


model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 3, bias=False)).double()
model[3].weight = model[0].weight
weights = dict(model.named_parameters())
with torch.no_grad():
    for number, weight in enumerate(weights.values()):
        weight.copy_(wave(weight.shape, number + 0.7))


def loss_with(weights, speed):
    return nn.functional.mse_loss(functional_call(model, weights, wave((5, 3), speed)), wave((5, 3), 2 * speed))


inner = torch.autograd.grad(loss_with(weights, 1.3), list(weights.values()), create_graph=True)
adapted = {name: weight - 0.4 * gradient for (name, weight), gradient in zip(weights.items(), inner, strict=True)}
meta = torch.autograd.grad(loss_with(adapted, 0.9), list(weights.values()))
for values in (torch.cat([gradient.flatten() for gradient in meta]), model[1].running_var):
    print(", ".join(f"{value:.10f}" for value in values.tolist()))
