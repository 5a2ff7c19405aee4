"""Times the models of models.cpp beside their twins in eager PyTorch, in turn: python models.py RUN [NAME...].

RUN is the checkout's `run` script. Each pair must first give the same loss from the same weights. PyTorch runs in
FP32, which is its fastest precision on a processor with no 16-bit arithmetic.
"""

import math
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from checks import check, failures, output_of
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F
from torch_step import keep_memory, time_steps

ROUNDS = 3


def by_head(x, heads):
    return x.unflatten(2, (heads, -1)).transpose(1, 2)


def by_token(x):
    return x.transpose(1, 2).flatten(2)


class LlamaBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(384, 1e-6), nn.RMSNorm(384, 1e-6)
        self.q, self.kv, self.out, self.up = (nn.Linear(384, width, bias=False) for width in (384, 256, 384, 2048))
        self.down = nn.Linear(1024, 384, bias=False)

    def forward(self, x, cos, sin):
        def rotated(t):
            a, b = t.chunk(2, -1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

        normed = self.norm1(x)
        k, v = by_head(self.kv(normed), 4).chunk(2, 1)
        q = rotated(by_head(self.q(normed), 6))
        x = x + self.out(by_token(F.scaled_dot_product_attention(q, rotated(k), v, is_causal=True, enable_gqa=True)))
        gate, value = self.up(self.norm2(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * value)


class Llama(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.blocks = nn.Embedding(8192, 384), nn.ModuleList(LlamaBlock() for _ in range(4))
        self.norm, self.head = nn.RMSNorm(384, 1e-6), nn.Linear(384, 8192, bias=False)

    def forward(self, ids, following):
        angles = torch.arange(512)[:, None] * torch.exp(torch.arange(32) * -0.3)
        x, cos, sin = self.tokens(ids), angles.cos(), angles.sin()
        for block in self.blocks:
            x = block(x, cos, sin)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), following)


class VitBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.qkv, self.out = nn.LayerNorm(192), nn.Linear(192, 576), nn.Linear(192, 192)
        self.norm2, self.up, self.down = nn.LayerNorm(192), nn.Linear(192, 768), nn.Linear(768, 192)

    def forward(self, x):
        x = x + self.out(by_token(F.scaled_dot_product_attention(*by_head(self.qkv(self.norm1(x)), 9).chunk(3, 1))))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Vit(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.places = nn.Conv2d(3, 192, 4, 4), nn.Embedding(64, 192)
        self.blocks, self.head = nn.Sequential(*(VitBlock() for _ in range(6))), nn.Linear(192, 10)

    def forward(self, images, labels):
        x = self.patches(images).flatten(2).transpose(1, 2) + self.places.weight
        return F.cross_entropy(self.head(self.blocks(x).mean(1)), labels)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages, self.head = nn.ModuleList(), nn.Conv2d(32, 3, 1)
        for inputs, width in [(3, 32), (32, 64), (64, 128), (192, 64), (96, 32)]:
            self.stages.append(nn.Sequential())
            for channels in (inputs, width):
                self.stages[-1].extend([nn.Conv2d(channels, width, 3, padding=1), nn.GroupNorm(8, width), nn.SiLU()])

    def forward(self, images, noise):
        def beside(coarse, fine):
            return torch.cat([F.interpolate(coarse, scale_factor=2), fine], 1)

        full = self.stages[0](images + noise)
        half = self.stages[1](F.avg_pool2d(full, 2))
        quarter = self.stages[2](F.avg_pool2d(half, 2))
        return F.mse_loss(self.head(self.stages[4](beside(self.stages[3](beside(quarter, half)), full))), noise)


class Pinn(nn.Module):
    def __init__(self):
        super().__init__()
        hidden = [layer for inputs in (2, 128, 128, 128) for layer in (nn.Linear(inputs, 128), nn.Tanh())]
        self.net = nn.Sequential(*hidden, nn.Linear(128, 1))

    def forward(self, places, times):
        x, t = places.detach().requires_grad_(), times.detach().requires_grad_()
        u = t * self.net(torch.cat([x, t], 1)) - torch.sin(math.pi * x)
        u_x, u_t = torch.autograd.grad(u.sum(), (x, t), create_graph=True)
        (u_xx,) = torch.autograd.grad(u_x.sum(), x, create_graph=True)
        return (u_t + u * u_x - u_xx / (100 * math.pi)).square().mean()


def ours(*arguments):
    return [float(word) for word in output_of("exec", Path(__file__).with_suffix(".cpp"), *arguments).split()]


def race(name, model):
    with tempfile.NamedTemporaryFile() as file:
        (our_loss,) = ours(name, "fp32", file.name)
        state = load_file(file.name)
    batch = [state.pop(key) for key in "xy"]
    batch = [t.contiguous(memory_format=torch.channels_last) if t.dim() == 4 else t for t in batch]
    model.to(memory_format=torch.channels_last).load_state_dict(state)
    loss = model(*batch).item()
    weights = sum(w.numel() for w in model.parameters())
    check(math.isclose(loss, our_loss, rel_tol=1e-4), f"{name}: {weights:,} weights, losses {our_loss} and {loss:g}")
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step():
        optimizer.zero_grad()
        loss = model(*batch)
        loss.backward()
        optimizer.step()
        return loss

    for precision in ["fp32", "fp16", "bf16"]:
        rounds = [(time_steps(step, 3, 11)[0], *ours(name, precision)) for _ in range(ROUNDS)]
        ratios = sorted(theirs / own for theirs, own, _ in rounds)
        print(
            f"  {precision}: {statistics.median(own for _, own, _ in rounds):.0f} ms and {rounds[0][2]:.0f} MiB; "
            f"PyTorch over ours {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})",
            flush=True,
        )


if __name__ == "__main__":
    keep_memory()
    MODELS = {"llama": Llama, "vit": Vit, "unet": UNet, "pinn": Pinn}
    for chosen in sys.argv[2:] or MODELS:
        race(chosen, MODELS[chosen]())
    sys.exit(1 if failures else 0)
