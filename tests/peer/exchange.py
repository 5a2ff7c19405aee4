"""Checks that models go to and from transformers, timm and PyTorch: python exchange.py RUN PAIRS PHOTOS.

RUN is the checkout's `run` script. PAIRS has English and German sentences in train.tsv and test.tsv, and PHOTOS has
class folders under validation and test.
"""

import json
import sys
import tempfile
from pathlib import Path

import pandas as pd
import timm
import torch
from checks import check, failures, output_of
from PIL import Image
from rouge_score.rouge_scorer import RougeScorer
from transformers import AutoTokenizer, T5ForConditionalGeneration

PAIRS, PHOTOS = Path(sys.argv[2]), Path(sys.argv[3])
PREFIX = "translate English to German: "
TRAIN, TEST = ((PAIRS / f"{split}.tsv").read_text().splitlines() for split in ("train", "test"))


def ours(*arguments):
    return json.loads(output_of(*arguments[:2], "--json", "--precision", "fp32", *arguments[2:]))


def their_answers(folder, sources):
    model, tokenizer = T5ForConditionalGeneration.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    ids = model.generate(**tokenizer([PREFIX + text for text in sources], padding=True, return_tensors="pt"))
    return tokenizer.batch_decode(ids, skip_special_tokens=True)


def check_tokens(name, model, texts, folder):
    (folder / "texts.txt").write_text("\n".join(texts))
    lines = output_of("exec", Path(__file__).with_name("t5_tokens.cpp"), model, folder / "texts.txt").splitlines()
    theirs = AutoTokenizer.from_pretrained(model)(texts).input_ids
    same = sum(list(map(int, line.split())) == ids for line, ids in zip(lines, theirs, strict=True))
    check(same == len(texts), f"{name}: the same token ids for {same} of {len(texts)} texts")


def check_generation(model):
    sources = [line.split("\t")[0] for line in TEST[:24]]
    usual = json.loads((model / "generation_config.json").read_text())
    for keys in (
        {"repetition_penalty": 3.0, "min_new_tokens": 14},
        {"num_beams": 3, "length_penalty": 3.0, "no_repeat_ngram_size": 2, "min_length": 12},
        {"num_beams": 3, "length_penalty": -1.0, "repetition_penalty": 1.5, "early_stopping": True},
        {"num_beams": 2, "early_stopping": "never", "suppress_tokens": [1674], "eos_token_id": [1, 5]},
        {"do_sample": True, "top_p": 0.01},
    ):
        (model / "generation_config.json").write_text(json.dumps(usual | keys | {"max_new_tokens": 24}))
        answers = ours("t5", "generate", "--weights", model, "--prefix", PREFIX, "--", *sources)
        same = sum(a == b for a, b in zip(answers, their_answers(model, sources), strict=True))
        check(same == len(sources), f"{keys}: the same {same} of {len(sources)} answers")
    (model / "generation_config.json").write_text(json.dumps(usual))


def check_fine_tuned_t5(model, folder):
    run, table = folder / "t5-run", folder / "answers.csv"
    (folder / "train.tsv").write_text("\n".join([line for line in TRAIN if {"Ä", "Ö"} & set(line)] + TRAIN[:300]))
    (folder / "test.tsv").write_text("\n".join(TEST[:50]))
    data = ["--data", folder / "train.tsv", "--valid", folder / "test.tsv", "--prefix", PREFIX]
    ours("t5", "train", "--weights", model, *data, "--epochs", 3, "--eval-every", 1000, "--out", run)
    check_tokens("with added characters", run, [line.split("\t")[1] for line in TRAIN], folder)
    sources = ["The doctors are tired.", "We need more doctors.", "Austria is small.", "The apples are red."]
    answers = ours("t5", "generate", "--weights", run, *sources)
    check(answers == their_answers(run, sources) and "Ärzte" in answers[0], f"both answer {answers}")

    scores = ours("t5", "eval", "--weights", run, "--data", folder / "test.tsv", "--output", table)
    rows = pd.read_csv(table)
    check(list(rows.prediction) == their_answers(run, rows.column_1), "the table has transformers' answers")
    for name in ("rouge1", "rouge2", "rougeL"):
        theirs = rows.apply(lambda r, n=name: RougeScorer([n]).score(r.column_2, r.prediction)[n].fmeasure, axis=1)
        check(abs(scores[name] - theirs.mean()) < 1e-9, f"{name} {scores[name]:.6f} for {theirs.mean():.6f}")


def check_t5(folder):
    saved, name = folder / "t5", "google-t5/t5-small"
    model = T5ForConditionalGeneration.from_pretrained(name)
    model.save_pretrained(saved, max_shard_size="100MB")
    AutoTokenizer.from_pretrained(name).save_pretrained(saved)
    check_tokens("saved again", saved, [text for line in TEST for text in line.split("\t")], folder)
    check_generation(saved)
    check_fine_tuned_t5(saved, folder)


def check_resnet18(folder):
    name, run, table = "timm/resnet18.a1_in1k", folder / "resnet18-run", folder / "classes.csv"
    state = torch.nn.DataParallel(timm.create_model(f"hf_hub:{name}", pretrained=True)).state_dict()
    torch.save({"epoch": 1, "state_dict": state}, folder / "new.pth")
    torch.save(state, folder / "old.pt", _use_new_zipfile_serialization=False)
    photo = next((PHOTOS / "test").rglob("*.jpg"))
    new, old = (ours("resnet18", "predict", "--weights", folder / file, photo) for file in ("new.pth", "old.pt"))
    check(new == old, f"both kinds of pickle take {photo.parent.name} for {new[0]['top'][0]['label']}")

    for weights in (name, folder / "new.pth"):
        out = run / Path(weights).stem
        flags = ["--data", PHOTOS / "validation", "--image-size", 64, "--epochs", 1, "--out", out]
        ours("resnet18", "train", "--weights", weights, *flags)
        ours("resnet18", "predict", "--weights", out, PHOTOS / "test", "--output", table)
        rows = pd.read_csv(table)
        model = timm.create_model(f"local-dir:{out}", pretrained=True).eval()
        prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        with torch.no_grad():
            best = (
                model(torch.stack([prepare(Image.open(file).convert("RGB")) for file in rows.file])).softmax(1).max(1)
            )
        same = (rows.prediction == [model.pretrained_cfg["label_names"][i] for i in best.indices]).sum()
        gap = abs(rows.probability - best.values.numpy()).max()
        check(same == len(rows), f"timm gives {same} of our {len(rows)} classes, with probabilities within {gap:.0e}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        check_resnet18(Path(temporary))
        check_t5(Path(temporary))
    sys.exit(1 if failures else 0)
