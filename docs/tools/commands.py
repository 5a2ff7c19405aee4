"""Runs the docs' shell commands in miniature: one step, small images, and a tiny T5 in place of a download."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TINY_T5 = str(ROOT / "tests/formats/1")
FEW_PRODUCTS = {"--examples": "2", "--top": "1", "--probes": "2", "--spectrum-steps": "2"}
SMALLER = {
    "resnet18 train": {"--steps": "1", "--image-size": "8", "--weights": "none", "--precision": "bf16"},
    "t5 train": {"--steps": "1", "--max-target-length": "4", "--precision": "bf16"},
    "resnet18 curvature": FEW_PRODUCTS,
    "t5 curvature": FEW_PRODUCTS,
    "bench": {"--steps": "1", "--warmup": "0", "--batch": "1"},
}
# Open MPI refuses to run as root, or more ranks than there are cores, unless it is told.
LAUNCHER_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def furnish(folder: Path) -> None:
    """Makes the files that the docs name."""
    for name in ("photos", "more-photos"):
        (folder / name).symlink_to(ROOT / "third_party/fashion-mnist")
    for name in ("unsorted", "dogs"):
        (folder / name).mkdir()
    for number in range(4):
        shutil.copy(ROOT / "docs/report.png", folder / f"dogs/{number}.png")
    (folder / "dogs/labels.csv").write_text("id,breed\n0,pug\n1,pug\n2,collie\n3,collie\n")
    for name in ("a.jpg", "unsorted/b.png"):
        shutil.copy(ROOT / "docs/report.png", folder / name)
    (folder / "t5").symlink_to(TINY_T5)
    (folder / "pairs.tsv").write_text("one\teins\ntwo\tzwei\nthree\tdrei\n")
    (folder / "test.csv").write_text("source,target\nfour,vier\n")


def in_miniature(arguments: list[str]) -> list[str]:
    name = " ".join(arguments[: 1 if arguments[0] in ("bench", "info") else 2])
    flags = dict(SMALLER.get(name, {}))
    if name == "t5 train" and "--weights" not in arguments:
        flags["--weights"] = TINY_T5
    words = ["t5-small" if word == "t5-large" else word for word in arguments]
    for flag, value in flags.items():
        at = words.index(flag) if flag in words else len(words)
        words[at : at + 2] = [flag, value]
    return words


def command_for(words: list[str], build: Path) -> list[str]:
    """What to run for a line. It is empty for one that needs PyTorch or a GPU, or that is a stage of CI itself."""
    if words[:2] == ["./run", "test"] and words[2:]:
        return [str(build / "bin/halfstep_tests"), *words[2:]]
    start = next((i for i, word in enumerate(words) if word in ("resnet18", "t5", "compare", "bench", "info")), None)
    if start is None:
        return []
    has_launcher = words[0].endswith("mpirun") and (ROOT / words[0]).exists()
    launcher = [str(ROOT / words[0]), *words[1 : start - 1]] if has_launcher else []
    return [*launcher, str(build / "bin/halfstep"), *in_miniature(words[start:])]


def faults_of(block: str, build: Path, folder: Path) -> list[str]:
    """Runs a block's lines in turn, in a furnished folder."""
    faults = subprocess.run(["bash", "-n"], input=block, capture_output=True, text=True).stderr.splitlines()
    for line in block.replace("\\\n", "").splitlines():
        words = shlex.split(line, comments=True)
        files = [word for word in words if re.fullmatch(r"(examples|tests|docs|\.ci)/\S+", word)]
        faults += [f"there is no {file}" for file in files if not (ROOT / file).exists()]
        if command := command_for(words, build):
            done = subprocess.run(
                command, cwd=folder, env=os.environ | LAUNCHER_SETTINGS, capture_output=True, text=True
            )
            faults += [f"{line}\n{done.stderr}"] if done.returncode != 0 else []
    return faults
