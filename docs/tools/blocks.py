"""Checks the docs' code blocks and links: python blocks.py BUILD, with CXX set.

A C++ or CMake block that is a quotation from the tree is compiled there. Every other C++ block is compiled here, as a
program or as the body of a function that is given the names in NAMES. A shell block is run by commands.py, and a TOML
block is given to the program.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import commands

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(sys.argv[1]).resolve()
PROGRAM = BUILD / "bin/halfstep"
NAMES = """
#include <halfstep/apps/train/train.h>
namespace hs = halfstep;
extern hs::Tensor x, y, images, labels, source, loss;
extern std::vector<hs::Tensor> w;
extern double lr;
extern hs::nn::Sequential model, critic;
extern hs::nn::Batches batches;
extern hs::optim::AdamW optimizer;
extern hs::amp::GradScaler scaler;
extern hs::amp::MixedPrecision amp;
"""


def squeezed(text: str) -> str:
    return "".join(text.split())


def run(*command: str | Path, text: str = "") -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, input=text, capture_output=True, text=True, check=False)


def compiler_faults(program: str) -> list[str]:
    flags = ["-std=c++20", "-fsyntax-only", "-I", str(BUILD / "include"), "-xc++", "-"]
    compiled = run(os.environ["CXX"], *flags, text=program)
    return [compiled.stderr] if compiled.returncode != 0 else []


def shell_faults(block: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        commands.furnish(Path(folder))
        return commands.faults_of(block, BUILD, Path(folder))


def toml_faults(block: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "flags.toml").write_text(block)
        flags = ["--config", f"{folder}/flags.toml", "--data", f"{folder}/absent.tsv", "--out", f"{folder}/run"]
        errors = run(PROGRAM, "t5", "train", *flags).stderr
    return [] if "absent.tsv" in errors else [errors]


def main() -> int:
    files = [ROOT / name for name in run("git", "-C", ROOT, "ls-files").stdout.splitlines()]
    tree = squeezed("".join(file.read_text() for file in files if file.suffix in (".cpp", ".h", ".txt")))
    faults, program = [], NAMES
    for page in (file for file in files if file.suffix == ".md"):
        text = page.read_text()
        found = []
        for match in re.finditer(r"(?ms)^```(\S*)\n(.*?)^```$", text):
            language, block = match.groups()
            if language == "cpp" and "int main(" in block:
                found += compiler_faults(block)
            elif language == "cpp" and squeezed(block) not in tree:
                body = re.sub(r"(?m)^#include .*", "", block)
                line = text.count("\n", 0, match.start()) + 2
                program += f'void block_{len(program)}() {{\n#line {line} "{page}"\n{body}}}\n'
            elif language == "cmake" and squeezed(block) not in tree:
                found.append("its CMake is not a quotation from a project that CI builds")
            elif language in ("sh", "toml"):
                found += shell_faults(block) if language == "sh" else toml_faults(block)
        for target in re.findall(r"\]\((?!http)([^)#]+)", re.sub(r"(?ms)^```.*?^```$", "", text)):
            found += [] if (page.parent / target).exists() else [f"it links to {target}, which is not there"]
        faults += [f"{page.relative_to(ROOT)}: {fault}" for fault in found]

    faults += compiler_faults(program)
    print(*faults, sep="\n", end="\n" if faults else "", file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
