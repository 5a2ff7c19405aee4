"""What the checks against other libraries share. Their first argument is the checkout's `run` script."""

import subprocess
import sys

failures = []


def check(passed, line):
    print(line if passed else f"FAILED {line}", flush=True)
    if not passed:
        failures.append(line)


def output_of(*arguments):
    return subprocess.run([sys.argv[1], *map(str, arguments)], check=True, capture_output=True, text=True).stdout
