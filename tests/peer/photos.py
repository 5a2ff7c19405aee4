"""Checks decoding against Pillow, and timm's ResNet18 against timm: python photos.py RUN PHOTOS [SUITE...].

RUN is the checkout's `run` script. PHOTOS has class folders under train, validation and test. Each SUITE is a folder of
JPEG and PNG files.
"""

import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image, ImageOps
from safetensors.numpy import load_file
from torchvision import datasets, transforms

RUN, PHOTOS = sys.argv[1], Path(sys.argv[2])
MODEL = "timm/resnet18.a1_in1k"
SIDE, EPOCHS, BATCH, RATE, SEEDS = 64, 3, 64, 0.01, (0, 1)


def output_of(*arguments):
    return subprocess.run([RUN, *map(str, arguments)], check=True, capture_output=True, text=True).stdout


def pillow_pixels(file):
    image = ImageOps.exif_transpose(Image.open(file))
    if image.mode == "I;16":  # Pillow's own conversion would clip these at 255.
        image = Image.fromarray((np.array(image) >> 8).astype(np.uint8))
    return np.array(image.convert("RGBA"))[..., :3].astype(int)


def check_pixels(suite, folder):
    files = sorted(file for file in Path(suite).rglob("*") if file.suffix in (".png", ".jpg"))
    output_of("exec", Path(__file__).with_name("pixels.cpp"), folder, *files)
    errors = [
        abs(load_file(folder / f"{i}.safetensors")["pixels"] - pillow_pixels(f)).max() for i, f in enumerate(files)
    ]
    print(f"{Path(suite).name}: {errors.count(0)} of {len(files)} files exact, the worst off by {max(errors)} of 255")
    return max(errors) <= 2


def check_top_classes():
    model = timm.create_model(f"hf_hub:{MODEL}", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    files = sorted((PHOTOS / "test").rglob("*.jpg"))[::3]
    with torch.no_grad():
        theirs = [model(prepare(Image.open(file).convert("RGB"))[None]).argmax().item() for file in files]
    ours = json.loads(output_of("resnet18", "predict", "--weights", MODEL, "--json", *files))
    same = sum(entry["top"][0]["index"] == index for entry, index in zip(ours, theirs, strict=True))
    print(f"the same top class as timm for {same} of {len(files)} photos")
    return same >= 0.98 * len(files)


def fine_tune_in_pytorch(seed):
    """Returns how many held-out photos it gets right, and their number."""
    torch.manual_seed(seed)
    model = timm.create_model(f"hf_hub:{MODEL}", pretrained=True, num_classes=len(list((PHOTOS / "train").iterdir())))
    config = timm.data.resolve_model_data_config(model)

    def photos(split, *middle):
        resize = transforms.Resize(int(SIDE / config["crop_pct"]), transforms.InterpolationMode.BICUBIC)
        steps = [resize, *middle, transforms.ToTensor(), transforms.Normalize(config["mean"], config["std"])]
        return datasets.ImageFolder(PHOTOS / split, transforms.Compose(steps))

    augment = transforms.RandomCrop(SIDE, SIDE // 12, padding_mode="edge"), transforms.RandomHorizontalFlip()
    batches = torch.utils.data.DataLoader(photos("train", *augment), BATCH, shuffle=True)
    steps = EPOCHS * len(batches)
    warmup = steps // 10
    optimizer = torch.optim.SGD(model.parameters(), RATE, momentum=0.9, weight_decay=5e-4)
    for step, (images, labels) in enumerate(batch for _ in range(EPOCHS) for batch in batches):
        decay = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
        optimizer.param_groups[0]["lr"] = RATE * ((step + 1) / warmup if step < warmup else decay)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    held = photos("validation", transforms.CenterCrop(SIDE)) + photos("test", transforms.CenterCrop(SIDE))
    model.eval()
    with torch.no_grad():
        return sum((model(x).argmax(1) == y).sum().item() for x, y in torch.utils.data.DataLoader(held, BATCH)), len(
            held
        )


def fine_tune(seed, out):
    recipe = ["--image-size", SIDE, "--epochs", EPOCHS, "--lr", RATE, "--seed", seed, "--out", out]
    recipe += ["--optimizer", "sgd", "--batch", BATCH, "--weight-decay", 5e-4, "--label-smoothing", 0]
    scores = [
        json.loads(output_of("resnet18", "train", "--weights", MODEL, "--data", PHOTOS, *recipe, "--json")),
        json.loads(output_of("resnet18", "eval", "--weights", out, "--data", PHOTOS / "test", "--json")),
    ]
    return sum(score["accuracy"] * score["examples"] for score in scores), sum(score["examples"] for score in scores)


def check_fine_tuning(folder):
    gap = 0
    for seed in SEEDS:
        ours, theirs = (
            100 * right / count for right, count in (fine_tune(seed, folder / str(seed)), fine_tune_in_pytorch(seed))
        )
        print(f"fine-tuned with seed {seed}: {ours:.1f}%, and PyTorch {theirs:.1f}%", flush=True)
        gap += (theirs - ours) / len(SEEDS)
    return gap < 2


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        results = [check_pixels(suite, Path(temporary)) for suite in sys.argv[3:]]
        results += [check_top_classes(), check_fine_tuning(Path(temporary))]
    print("passed" if all(results) else "FAILED")
    sys.exit(0 if all(results) else 1)
