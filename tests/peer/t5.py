"""Checks T5 against transformers and sacreBLEU: python t5.py RUN PAIRS.tsv [MODEL_ID...].

RUN is the checkout's `run` script, and PAIRS.tsv has at least 100 English and German sentences, unquoted.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import sacrebleu
import torch
from checks import check, failures, output_of
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer, T5ForConditionalGeneration

PAIRS = [line.split("\t") for line in Path(sys.argv[2]).read_text().splitlines()]
PREFIX = "translate English to German: "
SOURCES, TARGETS = zip(*PAIRS[:100], strict=True)
LONGEST = 64


def ours(command, weights, *flags):
    shared = ["--weights", weights, "--prefix", PREFIX, "--max-target-length", LONGEST, "--json"]
    return json.loads(output_of("t5", command, *shared, *flags))


def encode(tokenizer, sources):
    return tokenizer([PREFIX + text for text in sources], padding=True, return_tensors="pt")


def loss_of(model, tokenizer, rows):
    labels = tokenizer(list(TARGETS[rows]), padding=True, return_tensors="pt").input_ids
    return model(**encode(tokenizer, SOURCES[rows]), labels=labels.masked_fill(labels == 0, -100)).loss


def check_tokens(name, vocabulary, tokenizer, folder):
    texts = [text for pair in PAIRS for text in pair] + ["Fill <extra_id_0> in <extra_id_99>."]
    (folder / "texts.txt").write_text("\n".join(texts))
    lines = output_of("exec", Path(__file__).with_name("t5_tokens.cpp"), vocabulary, folder / "texts.txt").splitlines()
    same = sum(list(map(int, line.split())) == ids for line, ids in zip(lines, tokenizer(texts).input_ids, strict=True))
    check(same == len(texts), f"{name}: the same token ids for {same} of {len(texts)} texts")


def check_scores(name, model, tokenizer, folder):
    exact = loss_of(model, tokenizer, slice(100)).item()
    scores = {}
    for precision, bound in (("fp32", 1e-4 / exact), ("fp16", 0.01), ("bf16", 0.02)):
        scores[precision] = ours("eval", name, "--data", folder / "pairs.tsv", "--precision", precision)
        loss = scores[precision]["loss"]
        check(abs(loss / exact - 1) < bound, f"{name}: {precision} loss {loss:.6f} for {exact:.6f}")
    return scores["fp32"]["bleu"]


def their_answers(model, tokenizer, beams):
    """In the batches that halfstep makes: 64 at a time, by length."""
    order = sorted(range(len(SOURCES)), key=lambda i: -len(tokenizer(SOURCES[i]).input_ids))
    answers = {}
    for batch in (order[:64], order[64:]):
        ids = model.generate(**encode(tokenizer, [SOURCES[i] for i in batch]), num_beams=beams, max_new_tokens=LONGEST)
        answers.update(zip(batch, tokenizer.batch_decode(ids, skip_special_tokens=True), strict=True))
    return [answers[i] for i in range(len(SOURCES))]


def check_answers(name, model, tokenizer, bleu):
    for beams in (1, 4):
        start = time.perf_counter()
        theirs = their_answers(model, tokenizer, beams)
        middle = time.perf_counter()
        answers = ours("generate", name, "--precision", "fp32", "--beams", beams, "--", *SOURCES)
        times = f"in {time.perf_counter() - middle:.1f} s with start-up, against {middle - start:.1f} s without"
        same = sum(a == b for a, b in zip(answers, theirs, strict=True))
        check(same >= 98, f"{name}: {beams} beams give the same {same} of 100 answers, {times}")
        if beams == 1:
            expected = sacrebleu.corpus_bleu(answers, [TARGETS]).score
            check(abs(bleu - expected) < 0.05, f"{name}: BLEU {bleu:.4f} for {expected:.4f}")


def train(weights, folder, out, *flags):
    data = ["--data", folder / "pairs.tsv", "--valid", folder / "few.tsv", "--out", out, "--precision", "fp32"]
    ours("train", weights, *data, "--steps", 3, "--batch", 8, "--no-shuffle", "--dropout", 0, *flags)
    return T5ForConditionalGeneration.from_pretrained(out), AutoTokenizer.from_pretrained(out)


def check_steps(name, folder):
    for flag, make in (("sgd", lambda p: torch.optim.SGD(p, 1e-3, 0.9)), ("adamw", torch.optim.AdamW)):
        out = folder / f"{Path(name).name}-{flag}"
        trained, tokenizer = train(name, folder, out, "--optimizer", flag, "--lr", 1e-3, "--schedule", "constant")
        model = T5ForConditionalGeneration.from_pretrained(name)
        start = torch.nn.utils.parameters_to_vector(model.parameters()).detach().double()
        optimizer = make(model.parameters())
        for step in range(3):
            optimizer.zero_grad()
            loss_of(model, tokenizer, slice(8 * step, 8 * step + 8)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
        a, b = (torch.nn.utils.parameters_to_vector(m.parameters()).detach().double() for m in (trained, model))
        of_weights, of_move = ((a - b).norm() / size.norm() for size in (b, b - start))
        check(of_move < 0.01, f"{name}: three {flag} steps differ by {of_weights:.0e}, {of_move:.0e} of their move")


def check_new_vocabulary(folder):
    model, tokenizer = train("none", folder, folder / "tiny", "--size", "tiny")
    check_tokens("a new vocabulary", folder / "tiny/spiece.model", tokenizer, folder)
    loss = ours("eval", folder / "tiny", "--data", folder / "few.tsv", "--precision", "fp32")["loss"]
    exact = loss_of(model, tokenizer, slice(4)).item()
    check(abs(loss - exact) < 1e-4, f"a new model: loss {loss:.6f} for {exact:.6f}")


def main(folder):
    (folder / "pairs.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in PAIRS[:100]))
    (folder / "few.tsv").write_text("".join(f"{a}\t{b}\n" for a, b in PAIRS[:4]))
    check_new_vocabulary(folder)
    for name in sys.argv[3:] or ("google-t5/t5-small", "google/flan-t5-small"):
        model, tokenizer = T5ForConditionalGeneration.from_pretrained(name), AutoTokenizer.from_pretrained(name)
        check_tokens(name, hf_hub_download(name, "spiece.model"), tokenizer, folder)
        with torch.no_grad():
            check_answers(name, model, tokenizer, check_scores(name, model, tokenizer, folder))
        check_steps(name, folder)
    return 1 if failures else 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(Path(temporary)))
