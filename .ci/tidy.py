"""Runs clang-tidy: python tidy.py [CHANGED], with CXX set. CHANGED is a file that lists paths, and then only the
translation units that read one of them are checked.

Each batch of the unity build is one unit, which saves parsing the same headers again and again. Clang does not know
nvcc's dialect, so .cu files get only nvcc's own warnings, as errors.
"""

import functools
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build"
SETTINGS = re.compile(r"\.ci/|\.clang-tidy|CMakeLists\.txt|\.cmake$|environment\.yml|install\.sh")


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


@functools.cache
def resolved(name: str) -> Path:
    return (BUILD / name).resolve()


def untouched_objects(changed: list[str]) -> set[Path]:
    """The objects for which the compiler read none of these files, by Ninja's record of their last build."""
    if any(SETTINGS.search(name) for name in changed):
        return set()
    files = {ROOT / name for name in changed}
    untouched = set()
    for record in output_of("ninja", "-C", BUILD, "-t", "deps").split("\n\n"):
        heading, *read = record.split("\n")
        if heading.endswith("(VALID)") and files.isdisjoint(resolved(name.strip()) for name in read):
            untouched.add(resolved(heading.partition(": #deps")[0]))
    return untouched


def main() -> int:
    commands = json.loads((BUILD / "compile_commands.json").read_text())
    commands = [command for command in commands if not command["file"].endswith(".cu")]
    untouched = untouched_objects(Path(sys.argv[1]).read_text().splitlines()) if sys.argv[1:] else set()
    units = sorted({command["file"] for command in commands if resolved(command["output"]) not in untouched})
    total = len({command["file"] for command in commands})
    print(f"clang-tidy checks {len(units)} of {total} translation units", flush=True)

    compiler = os.environ["CXX"]
    flags = [
        "-Wno-error",  # GCC judges the warnings.
        "-Wno-unknown-warning-option",
        f"-idirafter{ROOT}/.env/include",
        f"--gcc-install-dir={Path(output_of(compiler, '-print-libgcc-file-name')).parent}",
        f"--sysroot={output_of(compiler, '-print-sysroot')}",
    ]
    root = re.escape(str(ROOT))
    tidy = [
        f"{ROOT}/.env-lint/bin/clang-tidy",
        "--quiet",
        f"-p={BUILD}",
        f"--config-file={ROOT}/.clang-tidy",
        f"--header-filter=^{root}/[a-z]+/",
        rf"--exclude-header-filter=^{root}/\.env",
        "--checks=-bugprone-suspicious-include",
        *(f"--extra-arg={flag}" for flag in flags),
    ]
    with ThreadPoolExecutor(int(os.environ.get("JOBS") or output_of("nproc"))) as pool:
        statuses = list(pool.map(lambda unit: subprocess.call([*tidy, unit]), units))
    return 1 if any(statuses) else 0


if __name__ == "__main__":
    sys.exit(main())
