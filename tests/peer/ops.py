"""Times each op beside PyTorch's in FP32, forward and backward, in turn: python ops.py RUN [NAME...].

RUN is the checkout's `run` script. It prints our time over PyTorch's, by the least of a few rounds, and PyTorch's own.
"""

import functools
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch.nn import functional as F
from torch_step import keep_memory

RUN, NAMES = sys.argv[1], sys.argv[2:]
SHAPES = {
    "matrix": ((64, 64), (1536, 1536)),
    "images": ((2, 16, 16, 16), (8, 64, 64, 64)),
    "heads": ((2, 2, 32, 32), (1, 4, 1024, 64)),
}
UNARY = "neg abs exp expm1 log log1p sqrt rsqrt sin cos erf floor round tanh sigmoid relu clone tril sum"


class Inputs:
    def __init__(self, kind, is_large, is_strided):
        shape = SHAPES[kind][is_large]

        def draw():
            t = torch.rand(shape) + 0.5
            if is_strided and kind == "images":
                return t.contiguous(memory_format=torch.channels_last)
            other = 2 if kind == "heads" else 0
            return t.transpose(1, other).contiguous().transpose(1, other) if is_strided else t

        self.x, self.y, self.w = (t.requires_grad_() for t in (draw(), draw(), torch.rand(shape[-1])))
        self.mask, self.ids = draw() > 1, torch.randperm(shape[-1])
        depths = (shape[1] if kind == "images" else 1, 1)
        self.full, self.thin = (torch.randn(shape[1], depth, 3, 3).requires_grad_() for depth in depths)


MATRIX = {name: lambda i, n=name: getattr(torch, n)(i.x) for name in UNARY.split()}
MATRIX |= {name: lambda i, n=name: getattr(F, n)(i.x) for name in ("softplus", "silu", "gelu", "leaky_relu")}
MATRIX |= {
    name: lambda i, n=name: getattr(torch, n)(i.x, i.y) for name in ("add", "mul", "div", "pow", "maximum", "lt")
}
MATRIX |= {
    name: lambda i, n=name: getattr(torch, n)(i.x, 1)
    for name in ("mean", "var", "amax", "argmax", "cumsum", "logsumexp", "softmax", "log_softmax")
}
MATRIX |= {
    "gelu_tanh": lambda i: F.gelu(i.x, approximate="tanh"),
    "square": lambda i: i.x**2,
    "clamp": lambda i: i.x.clamp(0.7, 1.2),
    "where": lambda i: torch.where(i.mask, i.x, i.y),
    "masked_fill": lambda i: i.x.masked_fill(i.mask, 0),
    "lerp": lambda i: torch.lerp(i.x, i.y, 0.3),
    "add_row": lambda i: i.x + i.w,
    "mul_row": lambda i: i.x * i.w,
    "dropout": lambda i: F.dropout(i.x, 0.1),
    "transpose": lambda i: i.x.T.contiguous() * 2,
    "sum_rows": lambda i: i.x.sum(0),
    "norm": lambda i: i.x.norm(dim=1),
    "any": lambda i: i.mask.any(1),
    "layer_norm": lambda i: F.layer_norm(i.x, i.w.shape, i.w, i.w),
    "rms_norm": lambda i: F.rms_norm(i.x, i.w.shape, i.w),
    "cross_entropy": lambda i: F.cross_entropy(i.x, i.ids),
    "mse_loss": lambda i: F.mse_loss(i.x, i.y),
    "bce_with_logits": lambda i: F.binary_cross_entropy_with_logits(i.x, i.y.detach()),
    "cat": lambda i: torch.cat([i.x, i.y], 1),
    "unbind": lambda i: torch.stack(i.x.unbind()),
    "split": lambda i: torch.cat(i.x.split(16, 1), 1),
    "repeat": lambda i: i.x.repeat(2, 1),
    "pad": lambda i: F.pad(i.x, (1, 1, 1, 1)),
    "embedding": lambda i: F.embedding(i.ids, i.x),
    "gather": lambda i: i.x.gather(1, i.ids.expand_as(i.x)),
    "index": lambda i: i.x[i.ids, 1:],
    "index_add": lambda i: i.x.index_add(0, i.ids, i.y),
    "index_put": lambda i: i.x.index_put((i.ids,), i.y),
    "scatter": lambda i: i.x.scatter(1, i.ids.expand_as(i.x), i.y),
    "masked_select": lambda i: i.x.masked_select(i.mask),
    "topk": lambda i: i.x.topk(5).values,
    "sort": lambda i: i.x.sort().values,
    "linear": lambda i: F.linear(i.x, i.y, i.w),
}
HEADS = {
    "einsum": lambda i: torch.einsum("bhqd,bhkd->bhqk", i.x, i.y),
    "attention": lambda i: F.scaled_dot_product_attention(i.x, i.y, i.y),
    "causal_attention": lambda i: F.scaled_dot_product_attention(i.x, i.y, i.y, is_causal=True),
}
IMAGES = {
    "conv2d": lambda i: F.conv2d(i.x, i.full, padding=1),
    "depthwise": lambda i: F.conv2d(i.x, i.thin, padding=1, groups=i.x.size(1)),
    "batch_norm": lambda i: F.batch_norm(i.x, None, None, i.w, i.w, training=True),
    "group_norm": lambda i: F.group_norm(i.x, 8, i.w, i.w),
    "max_pool2d": lambda i: F.max_pool2d(i.x, 2),
    "avg_pool2d": lambda i: F.avg_pool2d(i.x, 2),
    "adaptive_avg_pool2d": lambda i: F.adaptive_avg_pool2d(i.x, 7),
    "nearest": lambda i: F.interpolate(i.x, scale_factor=2),
    "bilinear": lambda i: F.interpolate(i.x, scale_factor=2, mode="bilinear"),
}


def their_time(op, inputs, rounds):
    seed = op(inputs).detach().clone()
    least = float("inf")
    for _ in range(rounds):
        start = time.perf_counter()
        y = op(inputs)
        if y.requires_grad:
            y.backward(seed)
        del y
        inputs.x.grad = inputs.y.grad = inputs.w.grad = inputs.full.grad = inputs.thin.grad = None
        least = min(least, time.perf_counter() - start)
    return least


def main():
    keep_memory()
    command = [RUN, "exec", Path(__file__).with_suffix(".cpp")]
    ours = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    inputs_for = functools.cache(Inputs)
    columns = [(size, layout) for size in ("small", "large") for layout in ("plain", "strided")]
    print(f"{'':20}" + "".join(f"{size + ', ' + layout:>20}" for size, layout in columns))
    for kind, ops in (("matrix", MATRIX), ("heads", HEADS), ("images", IMAGES)):
        for name in [name for name in ops if name in NAMES or not NAMES]:
            line = f"{name:20}"
            for size, layout in columns:
                print(name, size, layout, file=ours.stdin, flush=True)
                own = float(ours.stdout.readline())
                time.sleep(0.02)  # Idle threads spin for a while, and would take the other side's cores.
                inputs = inputs_for(kind, size == "large", layout == "strided")
                theirs = their_time(ops[name], inputs, 4 if size == "large" else 30)
                time.sleep(0.02)
                line += f"{own / theirs:6.2f} of {1000 * theirs:7.2f} ms"
            print(line, flush=True)


if __name__ == "__main__":
    main()
