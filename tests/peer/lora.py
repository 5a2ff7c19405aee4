"""Checks that LoRA adapters go to and from peft: python lora.py RUN PAIRS.tsv.

RUN is the checkout's `run` script, and PAIRS.tsv has at least 200 English and German sentences, unquoted.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from checks import check, failures, output_of
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoTokenizer, T5ForConditionalGeneration

BASE = "google/flan-t5-small"
PREFIX = "translate English to German: "
LINES = Path(sys.argv[2]).read_text().splitlines()
SCORED = LINES[:40]


def ours(*arguments):
    return json.loads(output_of("t5", *arguments, "--json"))


def our_loss(weights, pairs):
    flags = ["--data", pairs, "--prefix", PREFIX, "--precision", "fp32"]
    return ours("eval", "--weights", weights, *flags)["loss"]


def their_loss(model):
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    sources, targets = zip(*(line.split("\t") for line in SCORED), strict=True)
    labels = tokenizer(list(targets), padding=True, return_tensors="pt").input_ids
    inputs = tokenizer([PREFIX + text for text in sources], padding=True, return_tensors="pt")
    with torch.no_grad():
        return model.eval()(**inputs, labels=labels.masked_fill(labels == 0, -100)).loss.item()


def check_same(what, mine, theirs):
    check(abs(mine - theirs) < 1e-4, f"{what}: our loss is {mine:.6f}, and theirs {theirs:.6f}")


def main(folder):
    pairs, run, merged, theirs = (folder / name for name in ("valid.tsv", "run", "merged", "theirs"))
    pairs.write_text("\n".join(SCORED))
    (folder / "train.tsv").write_text("\n".join(LINES[40:200]))
    data = ["--data", folder / "train.tsv", "--valid", pairs, "--prefix", PREFIX]
    trained = ours("train", "--weights", BASE, *data, "--lora", 8, "--precision", "fp16", "--epochs", 2, "--out", run)
    before, after = trained["before"]["loss"], trained["loss"]
    check(after < before and trained["promoted"], f"FP16: from {before:.4f} to {after:.4f}, with {trained['promoted']}")

    loaded = their_loss(PeftModel.from_pretrained(T5ForConditionalGeneration.from_pretrained(BASE), run))
    check_same("our adapter", our_loss(run, pairs), loaded)
    ours("merge", "--weights", run, "--out", merged)
    check_same("merged", loaded, their_loss(T5ForConditionalGeneration.from_pretrained(merged)))

    patterns = {"rank_pattern": {"wo": 2}, "alpha_pattern": {r"EncDecAttention\.q": 3}}
    config = LoraConfig(
        r=4, lora_alpha=1, target_modules=["q", "wo"], init_lora_weights=False, use_rslora=True, **patterns
    )
    model = get_peft_model(T5ForConditionalGeneration.from_pretrained(BASE), config)
    model.save_pretrained(theirs)
    check_same("peft's adapter", our_loss(theirs, pairs), their_loss(model))
    ours("train", "--weights", theirs, *data, "--lora", 4, "--precision", "fp32", "--steps", 2, "--out", folder / "on")
    loaded = their_loss(PeftModel.from_pretrained(T5ForConditionalGeneration.from_pretrained(BASE), folder / "on"))
    check_same("peft's adapter, trained on", our_loss(folder / "on", pairs), loaded)


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
    sys.exit(1 if failures else 0)
