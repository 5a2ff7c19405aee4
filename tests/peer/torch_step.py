"""`halfstep bench` in PyTorch, with the same flags and JSON. T5 is that of transformers.

It is written for speed, to be a fair rival: images are channels-last, and the optimizers are fused.
"""

import argparse
import contextlib
import ctypes
import json
import resource
import statistics
import time
from collections import OrderedDict

import torch
from torch import nn
from torch.nn import functional as F

BATCHES = {"resnet18-32": 128, "resnet18-224": 32, "t5-small": 16, "t5-large": 2}


def convolution(inputs, outputs, side, stride=1):
    return nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False)


class Residual(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        stride = width // inputs
        self.conv1, self.bn1 = convolution(inputs, width, 3, stride), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = convolution(width, width, 3), nn.BatchNorm2d(width)
        projection = [convolution(inputs, width, 1, stride), nn.BatchNorm2d(width)] if stride > 1 else []
        self.downsample = nn.Sequential(*projection)

    def forward(self, x):
        inner = F.relu_(self.bn1(self.conv1(x)))
        return F.relu_(self.bn2(self.conv2(inner)).add_(self.downsample(x)))


class ResNet18(nn.Sequential):
    """With the names of halfstep's, so that each loads the other's weights."""

    def __init__(self, classes, small_stem):
        first = convolution(3, 64, 3) if small_stem else convolution(3, 64, 7, 2)
        parts = OrderedDict(conv1=first, bn1=nn.BatchNorm2d(64), relu=nn.ReLU(inplace=True))
        if not small_stem:
            parts["maxpool"] = nn.MaxPool2d(3, 2, 1)
        for stage, width in enumerate([64, 128, 256, 512], start=1):
            parts[f"layer{stage}"] = nn.Sequential(Residual(max(width // 2, 64), width), Residual(width, width))
        parts.update(avgpool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(512, classes))
        super().__init__(parts)


class AdaHessian:
    """With one probe. A filter's curvatures are averaged over its pixels, as the paper's are."""

    def __init__(self, weights, lr=1e-6, betas=(0.9, 0.999), eps=1e-4):
        self.weights, self.lr, self.betas, self.eps, self.updates = weights, lr, betas, eps, 0
        self.means = [torch.zeros_like(w) for w in weights]
        self.squares = [torch.zeros_like(self.by_block(w)) for w in weights]

    @staticmethod
    def by_block(values):
        return values.mean((2, 3), keepdim=True) if values.dim() == 4 else values

    def step(self, loss, scale):
        scaled = torch.autograd.grad(loss * scale, self.weights, create_graph=True)
        signs = [torch.empty_like(w).bernoulli_().mul_(2).sub_(1) for w in self.weights]
        products = torch.autograd.grad(scaled, self.weights, signs)
        self.updates += 1
        beta1, beta2 = self.betas
        with torch.no_grad():
            for i, weight in enumerate(self.weights):
                curvature = self.by_block(products[i].abs())
                self.means[i].mul_(beta1).add_(scaled[i], alpha=(1 - beta1) / scale)
                self.squares[i].mul_(beta2).addcmul_(curvature, curvature, value=(1 - beta2) / scale**2)
                root = self.squares[i].div(1 - beta2**self.updates).sqrt_().add_(self.eps)
                weight.addcdiv_(self.means[i], root, value=-self.lr / (1 - beta1**self.updates))


def make_workload(args):
    """A model, and a function that gives its loss on one random batch."""
    batch = args.batch or BATCHES[args.workload]
    family, size = args.workload.split("-")
    if family == "resnet18":
        classes = 10 if size == "32" else 1000
        model = ResNet18(classes, size == "32").to(args.device, memory_format=torch.channels_last)
        pixels = torch.randn(batch, int(size), int(size), 3, device=args.device).permute(0, 3, 1, 2)
        labels = torch.randint(classes, [batch], device=args.device)
        return model, lambda: F.cross_entropy(model(pixels), labels)

    import transformers

    sizes = {"d_model": 1024, "d_ff": 4096, "num_heads": 16, "num_layers": 24} if size == "large" else {}
    config = transformers.T5Config(use_cache=False, decoder_start_token_id=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config).to(args.device).train()
    ids = [torch.randint(2, 32000, [batch, args.tokens], device=args.device) for _ in range(2)]
    return model, lambda: model(ids[0], labels=ids[1]).loss


def make_step(args):
    model, loss_of = make_workload(args)
    forward = torch.compile(loss_of, mode=args.mode) if args.compile else loss_of
    weights = list(model.parameters())
    scale = 256.0 if args.precision == "fp16" else 1.0
    scaler = torch.amp.GradScaler(args.device, scale, enabled=scale > 1)
    dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(args.precision)
    optimizer = {
        "sgd": lambda: torch.optim.SGD(weights, 1e-3, momentum=0.9, weight_decay=5e-4, fused=True),
        "adamw": lambda: torch.optim.AdamW(weights, 1e-5, fused=True, capturable=args.graph),
        "adahessian": lambda: AdaHessian(weights),
    }[args.optimizer]()

    def step():
        with contextlib.ExitStack() as modes:
            if dtype:
                modes.enter_context(torch.autocast(args.device, dtype, cache_enabled=not args.graph))
            if args.optimizer == "adahessian":  # Only plain attention can be differentiated twice.
                modes.enter_context(nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH))
            loss = forward()
        if args.optimizer == "adahessian":
            optimizer.step(loss, scale)
        else:
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return loss.detach()

    return captured(step) if args.graph else step


def captured(step):
    """The step as a CUDA graph. PyTorch asks for a few steps on another stream first."""
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        step(), step(), step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = step()
    return lambda: graph.replay() or loss


def keep_memory():
    """glibc would give large blocks back to the system, and each step would fault their pages in again."""
    for setting, value in {-1: -1, -4: 0}.items():  # M_TRIM_THRESHOLD and M_MMAP_MAX
        ctypes.CDLL(None).mallopt(setting, value)


def time_steps(step, warmup, steps):
    """The median in milliseconds, and the last loss. Reading a loss waits for its device."""
    times = []
    for _ in range(warmup + steps):
        began = time.perf_counter()
        loss = step().item()
        times.append(1000 * (time.perf_counter() - began))
    return statistics.median(times[warmup:]), loss


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=BATCHES)
    parser.add_argument("--optimizer", choices=["sgd", "adamw", "adahessian"], default="sgd")
    parser.add_argument("--precision", choices=["fp32", "fp16", "bf16"], default="fp32")
    for flag, default in {
        "device": "cpu",
        "batch": 0,
        "tokens": 64,
        "steps": 5,
        "warmup": 2,
        "mode": "default",
    }.items():
        parser.add_argument(f"--{flag}", type=type(default), default=default)
    for flag in ["compile", "graph", "keep-memory"]:
        parser.add_argument(f"--{flag}", action="store_true")
    args = parser.parse_args()
    if args.keep_memory:
        keep_memory()
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    step_ms, loss = time_steps(make_step(args), args.warmup, args.steps)
    resident = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak = resident if args.device == "cpu" else torch.cuda.max_memory_allocated()
    result = {"step_ms": step_ms, "peak_mib": peak >> 20, "loss": loss, "torch": torch.__version__}
    print(json.dumps(vars(args) | result))
