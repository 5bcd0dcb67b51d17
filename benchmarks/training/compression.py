"""Trains the two examples on two test hosts with each compression, and compares the results.

    python -m benchmarks.training.compression --plot docs/guides/compression.svg

It needs root, matplotlib and transformers, and fails if a final metric is more than 1% from that of
uncompressed training. distilgpt2 learns Python's language reference.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.common.jobs import ROOT

TOLERANCE = 0.01
# Uncompressed training is a thick line, so that the others can be seen on top of it.
STYLES = {
    "none": {"color": "#c8c8c8", "linewidth": 5},
    "fp16": {"color": "#009e73", "linewidth": 1, "linestyle": ":"},
    "bf16": {"color": "#0072b2", "linewidth": 1, "linestyle": "--"},
    "int8": {"color": "#d55e00", "linewidth": 1},
}


@dataclass(frozen=True)
class Example:
    script: str
    metric: str
    # Finds the metric in the script's output.
    pattern: str
    unit: str
    y_scale: str


EXAMPLES = {
    "digits": Example("digits.py", "test accuracy, %", r"accuracy: ([\d.]+)%", "epoch", "log"),
    "distilgpt2": Example("finetune_gpt2.py", "held-out loss", r"after: (\S+)", "step", "linear"),
}


def language_model_flags(folder: Path, steps: int) -> list[str]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    for loader in AutoModelForCausalLM, AutoTokenizer:  # The test hosts cannot download it.
        loader.from_pretrained("distilbert/distilgpt2")
    text = folder / "reference.txt"
    text.write_text("\n\n".join(topics.values()), encoding="utf-8")
    return [str(text), "--steps", str(steps), "--length", "64"]


def train(example: Example, flags: list[str]) -> tuple[list[float], float]:
    """Returns the training losses and the final metric."""
    hosts = [str(ROOT / "tests/testbed/hosts"), "-n", "2"]
    launcher = [sys.executable, "-m", "roundel", "run", "-np", "2", "-H", "node1,node2"]
    program = [sys.executable, str(ROOT / "examples" / example.script), *flags]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [*hosts, *launcher, *program], env=environment, capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise SystemExit(f"{' '.join(program)} failed:\n{done.stdout}{done.stderr}")
    losses = re.findall(rf"{example.unit}.* loss ([\d.]+)", done.stdout)
    return list(map(float, losses)), float(re.findall(example.pattern, done.stdout)[0])


def plot(curves: dict[str, dict[str, list[float]]], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure = Figure(figsize=(4 * len(curves), 2.8), layout="constrained")
    for index, (name, by_compression) in enumerate(curves.items(), 1):
        axes, example = figure.add_subplot(1, len(curves), index), EXAMPLES[name]
        for compression, losses in by_compression.items():
            axes.plot(range(1, len(losses) + 1), losses, label=compression, **STYLES[compression])
        axes.set(title=name, xlabel=example.unit, ylabel="training loss", yscale=example.y_scale)
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=EXAMPLES, help="one example")
    lossy = list(STYLES)[1:]
    parser.add_argument("--compressions", nargs="+", choices=lossy, default=lossy)
    parser.add_argument("--steps", type=int, default=20, help="for distilgpt2")
    parser.add_argument("--plot", type=Path, help="a file for the loss curves")
    arguments = parser.parse_args()

    curves: dict[str, dict[str, list[float]]] = {}
    misses = []
    print("| Model | Metric | Compression | Value | Difference |\n|---|---|---|---:|---:|")
    with tempfile.TemporaryDirectory() as folder:
        for name in [arguments.only] if arguments.only else EXAMPLES:
            example, metrics = EXAMPLES[name], {}
            flags = [] if name == "digits" else language_model_flags(Path(folder), arguments.steps)
            for compression in "none", *arguments.compressions:
                losses, metrics[compression] = train(
                    example, [*flags, "--compression", compression]
                )
                curves.setdefault(name, {})[compression] = losses
                change = metrics[compression] / metrics["none"] - 1
                if not abs(change) <= TOLERANCE:
                    misses.append(f"{name} with {compression}")
                cells = name, example.metric, compression, metrics[compression], f"{change:+.2%}"
                print("|", " | ".join(map(str, cells)), "|", flush=True)
    if arguments.plot:
        plot(curves, arguments.plot)
    if misses:
        raise SystemExit(f"Not within {TOLERANCE:.0%} of uncompressed: {', '.join(misses)}")


if __name__ == "__main__":
    main()
