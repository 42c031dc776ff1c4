"""Times SharedPassage beside WindowMin through the program, by turns, on the same ReCAM questions."""

import argparse
import json
import subprocess
import tempfile
from functools import partial
from pathlib import Path

from contest import by_turns, timed
from workloads import read_typical

POLICIES = ["window-min", "shared-passage"]


def command(arguments: argparse.Namespace, verb: str, data: Path, policy: str, *flags: object) -> list[str]:
    words = [
        arguments.program,
        verb,
        "--model",
        arguments.model,
        "--data",
        data,
        "--long-input",
        policy,
        *flags,
    ]
    return [str(word) for word in words]


def predict(arguments: argparse.Namespace, data: Path, precision: str, policy: str) -> tuple[float, None]:
    """The whole process."""
    words = command(arguments, "predict", data, policy, "--precision", precision)
    return timed(lambda: subprocess.run(words, check=True, capture_output=True))[0], None


def train(arguments: argparse.Namespace, data: Path, policy: str) -> tuple[float, None]:
    """The steps of one epoch, as the run's log times them."""
    out = data.parent / policy
    flags = ["--epochs", 1, "--batch-size", 30, "--out", out, "--overwrite"]
    subprocess.run(command(arguments, "train", data, policy, *flags), check=True, capture_output=True)
    return json.loads((out / "legere-run/log.jsonl").read_text().splitlines()[-1])["seconds"], None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a checkpoint with a discriminator head")
    parser.add_argument("--data", type=Path, required=True, help="the folder of public data sets")
    parser.add_argument("--program", type=Path, default=Path("build/legere"))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        data = Path(work) / "questions.jsonl"
        for label, count, job in [
            ("Prediction in fp32", 18, partial(predict, arguments, data, "fp32")),
            ("Prediction in int8", 36, partial(predict, arguments, data, "int8")),
            ("Training", 6, partial(train, arguments, data)),
        ]:
            data.write_text("\n".join(map(json.dumps, read_typical("cloze", arguments.data, count))))
            (plain, _), (shared, _) = by_turns({each: partial(job, each) for each in POLICIES}, 3).values()
            print(
                f"| {label}, {count} questions | {plain:.1f} s | {shared:.1f} s | {plain / shared:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
