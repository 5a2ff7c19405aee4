"""Times halfstep and PyTorch in turn, and prints PyTorch's step time over ours with its spread.

RUN is a `run` script, the checkout's or the package's. PEER stands in for torch_step.py.
Each side gets the precision that is fastest for it. PyTorch is also compiled, and on a GPU captured, where that works.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

ROWS = ["resnet18-32:sgd", "resnet18-224:sgd", "t5-small:adamw", "resnet18-32:adahessian", "t5-small:adahessian"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run")
parser.add_argument("peer", nargs="?", default=str(Path(__file__).with_name("torch_step.py")))
parser.add_argument("--rows", nargs="*", default=ROWS, metavar="WORKLOAD:OPTIMIZER")
parser.add_argument("--device", default="cpu")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--steps", type=int, default=3)
parser.add_argument("--warmup", type=int, default=1)
parser.add_argument("--no-compile", action="store_true")
parser.add_argument("--tiny-op", action="store_true", help="also time an op on a tiny tensor; it needs the checkout")
parser.add_argument("--seconds", type=float, default=1e6, help="whatever has not run by then is left out")
parser.add_argument("--json", type=Path, help="every run's result goes here")
args = parser.parse_args()
DEADLINE = time.monotonic() + args.seconds
log = []
closest = {}


def bench(command, row, precision, *flags):
    """One run's result, or None if it failed or there is no time."""
    workload, optimizer = row.split(":")
    shared = ["--optimizer", optimizer, "--precision", precision, "--device", args.device]
    line = [*command, workload, *shared, "--steps", str(args.steps), "--warmup", str(args.warmup), *flags]
    try:
        done = subprocess.run(line, capture_output=True, text=True, timeout=max(DEADLINE - time.monotonic(), 0.01))
        log.append(json.loads(done.stdout) if done.returncode == 0 else {"command": line, "error": done.stderr[-500:]})
    except subprocess.TimeoutExpired:
        log.append({"command": line, "error": "out of time"})
    if args.json:
        args.json.write_text(json.dumps(log, indent=1))
    return None if "error" in log[-1] else log[-1]


def ours(row, precision):
    return bench([args.run, "bench"], row, precision)


def theirs(row, precision, *flags):
    return bench([sys.executable, args.peer], row, precision, *flags)


def precisions():
    """Ours, and PyTorch's. A 16-bit type that the processor lacks takes PyTorch minutes for a step."""
    info = subprocess.run([args.run, "info", "--json", "--device", args.device], check=True, capture_output=True)
    has_bf16 = json.loads(info.stdout)["devices"][0]["native_bf16"]
    if args.device != "cpu":
        return (["bf16" if has_bf16 else "fp16"],) * 2
    return ["fp16", "bf16", "fp32"], ["bf16", "fp32"] if has_bf16 else ["fp32"]


def times_of(runs):
    return [run["step_ms"] for run in runs]


def fastest(runs_by_kind):
    complete = [runs for runs in runs_by_kind.values() if all(runs)]
    return min(complete, key=lambda runs: statistics.median(times_of(runs)), default=None)


def report(row, label, peer, own):
    ratios = sorted(a / b for a, b in zip(times_of(peer), times_of(own), strict=False))
    closest[row] = min(closest.get(row, (float("inf"), "")), (statistics.median(ratios), label))
    print(
        f"{row}: {label} PyTorch {statistics.median(times_of(peer)):.1f} ms in {peer[0]['precision']}, ours "
        f"{statistics.median(times_of(own)):.1f} ms in {own[0]['precision']}: "
        f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})",
        flush=True,
    )


def race(row, own_precisions, peer_precisions):
    own, peer = {name: [] for name in own_precisions}, {name: [] for name in peer_precisions}
    for _ in range(args.rounds):
        for name, runs in peer.items():
            runs.append(theirs(row, name, "--keep-memory"))
        for name, runs in own.items():
            runs.append(ours(row, name))
    best, rival = fastest(own), fastest(peer)
    if not best or not rival:
        print(f"{row}: no result: {[entry['error'] for entry in log if 'error' in entry][-1]}")
        return None
    report(row, "eager", rival, best)
    lean = theirs(row, rival[0]["precision"], "--steps", "1") if args.device == "cpu" else rival[0]
    for name, runs in own.items():
        if lean and all(runs):
            peak = max(run["peak_mib"] for run in runs)
            share = f"{100 * peak / lean['peak_mib']:.0f}% of PyTorch's {lean['peak_mib']}"
            print(f"  {name}: {statistics.median(times_of(runs)):.1f} ms and {peak} MiB, {share}", flush=True)
    return rival[0]["precision"], best[0]["precision"]


def modes_for(row):
    """PyTorch's faster modes. torch.compile has no second derivatives, and only a GPU has graphs."""
    compiles = not args.no_compile and not row.endswith("adahessian")
    compiled = [["--compile"]] if compiles else []
    if args.device == "cpu":
        return compiled
    more = [["--compile", "--mode", "reduce-overhead"], ["--compile", "--graph"]] if compiles else []
    return [["--graph"], *compiled, *more]


def race_mode(row, mode, peer_precision, own_precision):
    peer, own = [], []
    for _ in range(args.rounds):
        theirs_now = theirs(row, peer_precision, "--keep-memory", *mode)
        if not theirs_now or not (run := ours(row, own_precision)):
            break
        peer.append(theirs_now)
        own.append(run)
    if own:
        report(row, " ".join(mode), peer, own)
    else:
        print(f"{row}: no result for {' '.join(mode)}")


def race_tiny_op():
    import torch

    w = torch.ones(4, requires_grad=True)

    def microseconds():
        start, x = time.perf_counter(), w
        for _ in range(500):
            x = torch.relu(x * w)
        x.sum().backward()
        del x
        return (time.perf_counter() - start) * 1e6 / 1000

    for _ in range(args.rounds):
        program = [args.run, "exec", Path(__file__).with_name("tiny_op.cpp")]
        own = float(subprocess.run(program, check=True, capture_output=True).stdout)
        peer = statistics.median(microseconds() for _ in range(101))
        print(f"a tiny op: PyTorch {peer:.2f} us, ours {own:.2f} us: {peer / own:.2f}")


if __name__ == "__main__":
    chosen = {row: race(row, *precisions()) for row in args.rows}
    # Mode by mode, so that every row has had the quickest ones if the time runs out.
    for turn in range(4):
        for row, best in chosen.items():
            if best and turn < len(modes_for(row)):
                race_mode(row, modes_for(row)[turn], *best)
    for row, (ratio, label) in closest.items():
        print(f"{row}: PyTorch at its best, {label}, takes {ratio:.2f} times our time")
    if args.tiny_op:
        race_tiny_op()
    sys.exit(0 if all(chosen.values()) else 1)
