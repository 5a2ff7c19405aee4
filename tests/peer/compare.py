"""Checks what dump.cpp wrote against PyTorch: python compare.py FOLDER.

Every figure is a relative distance from PyTorch's FP64 result, which ours must match. In FP32 a ReLU that rounding
turns the other way moves both sides, so PyTorch's is shown too.
"""

import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch_step import ResNet18

FOLDER = Path(sys.argv[1])
OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, lr=0.01, momentum=0.9, weight_decay=5e-4),
    "adamw": lambda p: torch.optim.AdamW(p, lr=1e-4),
}


def read(stem, name):
    return load_file(FOLDER / f"{stem}-{name}.safetensors")


def start(stem, dtype):
    model = ResNet18(10, stem == "small")
    model.load_state_dict(read(stem, "start"), strict=True)
    model.to(dtype)
    data = read(stem, "data")
    return model, lambda i: torch.nn.functional.cross_entropy(model(data["images"][i].to(dtype)), data["labels"][i])


def three_steps(stem, name, dtype):
    model, loss = start(stem, dtype)
    optimizer = OPTIMIZERS[name](model.parameters())
    for i in range(3):
        optimizer.zero_grad()
        loss(i).backward()
        optimizer.step()
    return model.state_dict()


def product(stem, dtype):
    model, loss = start(stem, dtype)
    names, weights = zip(*model.named_parameters(), strict=True)
    probes = read(stem, "product-float32")
    gradients = torch.autograd.grad(loss(0), weights, create_graph=True)
    products = torch.autograd.grad(gradients, weights, [probes[f"probe.{name}"].to(dtype) for name in names])
    return {
        f"{kind}.{name}": value.detach()
        for kind, values in (("gradient", gradients), ("product", products))
        for name, value in zip(names, values, strict=True)
    }


def distance(state, exact, wanted):
    a, b = (torch.cat([s[key].double().flatten() for key in exact if wanted(key)]) for s in (state, exact))
    return ((a - b).norm() / b.norm()).item()


def compare(stem, name, exact, single, parts):
    """Returns whether FP64 matches, and FP32 is within a thousandth or no further than three times PyTorch's own."""
    passed = True
    for part, wanted in parts.items():
        ours = {bits: distance(read(stem, f"{name}-float{bits}"), exact, wanted) for bits in (64, 32)}
        theirs = distance(single, exact, wanted)
        print(f"{stem} {name} {part}: FP64 {ours[64]:.1e}, FP32 {ours[32]:.1e}, PyTorch's FP32 {theirs:.1e}")
        passed &= ours[64] < 1e-9 and ours[32] < max(1e-3, 3 * theirs)
    return passed


def main():
    passed = True
    for stem in ("small", "large"):
        parts = {
            "weights": lambda key: key.endswith(("weight", "bias")),
            "statistics": lambda key: "running" in key,
            "counts": lambda key: "tracked" in key,
        }
        for name in OPTIMIZERS:
            exact, single = (three_steps(stem, name, dtype) for dtype in (torch.float64, torch.float32))
            passed &= compare(stem, name, exact, single, parts)
        parts = {"gradient": lambda key: key.startswith("gradient"), "Hz": lambda key: key.startswith("product")}
        exact = product(stem, torch.float64)
        passed &= compare(stem, "product", exact, product(stem, torch.float32), parts)
        gradient, hz = (distance(read(stem, "product-float16"), exact, wanted) for wanted in parts.values())
        print(f"{stem} FP16: gradient {gradient:.1e}, Hz {hz:.1e}")
        passed &= hz < 2 * gradient
    print("passed" if passed else "FAILED")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
