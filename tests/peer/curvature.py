"""Compares the Hessian's top eigenvalue with PyHessian's: python curvature.py RUN WEIGHTS DATA.

RUN is the checkout's `run` script. WEIGHTS is a run of ResNet18 with the large stem, and DATA its class folders; or a
T5's folder, and a file of English and German sentences.
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

import torch
from checks import check, failures, output_of
from pyhessian import hessian
from safetensors.torch import save_file

WEIGHTS, DATA = Path(sys.argv[2]), Path(sys.argv[3])


def resnet18_task():
    import timm
    from PIL import Image

    model = timm.create_model(f"local-dir:{WEIGHTS}", pretrained=True)
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    files = sorted(DATA.rglob("*.jpg"))[::5][:64]
    x = torch.stack([prepare(Image.open(file).convert("RGB")) for file in files])
    y = torch.tensor([model.pretrained_cfg["label_names"].index(file.parent.name) for file in files])
    return model, torch.nn.functional.cross_entropy, x, y


def t5_task():
    from transformers import AutoTokenizer, T5ForConditionalGeneration

    tokenizer = AutoTokenizer.from_pretrained(WEIGHTS)
    sources, targets = zip(*(line.split("\t") for line in DATA.read_text().splitlines()[:16]), strict=True)
    x = tokenizer([f"translate English to German: {text}" for text in sources], padding=True, return_tensors="pt")
    y = tokenizer(list(targets), padding=True, return_tensors="pt").input_ids
    y = y.masked_fill(y == 0, -100)

    class Loss(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.t5 = T5ForConditionalGeneration.from_pretrained(WEIGHTS, attn_implementation="eager")

        def forward(self, ids):
            return self.t5(input_ids=ids, attention_mask=x.attention_mask, labels=y).loss

    return Loss(), lambda loss, _: loss, x.input_ids, y


def main():
    model, criterion, x, y = resnet18_task() if DATA.is_dir() else t5_task()
    with tempfile.TemporaryDirectory() as folder:
        save_file({"x": x, "y": y}, f"{folder}/batch.safetensors")
        line = output_of("exec", Path(__file__).with_suffix(".cpp"), WEIGHTS, f"{folder}/batch.safetensors")
    top, seconds, mib, products = map(float, line.split())

    start = time.perf_counter()
    peer = hessian(model, criterion, data=(x, y), cuda=False)
    quick = peer.eigenvalues(top_n=1)[0][0]
    their_seconds = time.perf_counter() - start
    their_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"Ours: {top:.5g} in {seconds:.1f} s and {mib:.0f} MiB, after {products:.0f} products")
    print(f"PyHessian's: {quick:.5g} in {their_seconds:.1f} s and {their_mib} MiB")
    # Power iteration stops once a step changes little, which is too early where the top two eigenvalues are close.
    settled = peer.eigenvalues(top_n=1, tol=2e-5)[0][0]
    check(abs(top - settled) < 0.03 * settled, f"PyHessian settles at {settled:.5g}")


if __name__ == "__main__":
    torch.manual_seed(0)
    main()
    sys.exit(1 if failures else 0)
