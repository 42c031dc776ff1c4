"""Measures what docs/long-runs.md reports: the memory of large models and of long runs, and two ranks' speed.

Run it under `./run exec`, for mpirun. The checkpoints are seeded, and kept in the work folder.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import time
from pathlib import Path
from typing import Any

import transformers
from workloads import read_questions, seeded_electra


class Runs:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.work: Path = arguments.work
        self.questions = read_questions("cloze", arguments.data)

    def train(self, model: str, questions: list[Any], flags: str) -> list[str]:
        (self.work / "train.jsonl").write_text("\n".join(map(json.dumps, questions)))
        shutil.rmtree(self.work / "run", ignore_errors=True)
        files = ["--model", model, "--data", self.work / "train.jsonl", "--out", self.work / "run"]
        return [*map(str, [self.arguments.program, "train", *files]), "--device", "cpu", *flags.split()]

    def log(self) -> list[Any]:
        path = self.work / "run" / "legere-run" / "log.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [step for step in map(json.loads, lines) if "tokens" in step]

    def seeded_albert_xxlarge(self) -> str:
        folder = self.work / "xxlarge"
        if not (folder / "tokenizer.json").exists():
            transformers.AlbertModel(transformers.AlbertConfig()).save_pretrained(folder)
            transformers.AutoTokenizer.from_pretrained("albert/albert-base-v2").save_pretrained(folder)
        return str(folder)

    def memory(self) -> None:
        longest = sorted(self.questions, key=lambda question: len(question["article"]))[-4:]
        large = seeded_electra("large", self.work / "large")
        for model, flags in [
            (large, "--recipe disc --batch-size 2"),
            (large, "--recipe disc-recadam --batch-size 2 --memory 8"),
            (self.seeded_albert_xxlarge(), "--recipe pet --batch-size 1"),
        ]:
            command = ["/usr/bin/time", "-f", "%M", *self.train(model, longest, flags + " --max-steps 2")]
            said = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
            plan = next(line for line in said if "micro-batches" in line)
            print(f"{Path(model).name}, {flags}: peak {int(said[-1]) * 1024 / 1e9:.2f} GB; planned {plan}")
            print(f"  {[(step['tokens'], round(step['seconds'])) for step in self.log()]}", flush=True)

    def growth(self) -> None:
        short = [one | {"article": one["article"][: i % 200]} for i, one in enumerate(self.questions)]
        flags = "--max-steps 2000 --batch-size 2 --save-every 100 --optimizer recadam"
        resident: dict[int, list[float]] = {}
        with subprocess.Popen(self.train(seeded_electra("small", self.work / "small"), short, flags)) as run:
            while run.poll() is None:
                pages = int(Path(f"/proc/{run.pid}/statm").read_text().split()[1])
                resident.setdefault(len(self.log()) // 250, []).append(pages * 4096 / 1e6)
                time.sleep(1)
        print(
            "Median MB by step:",
            {250 * part: round(statistics.median(own)) for part, own in resident.items()},
        )

    def ranks(self) -> None:
        model = seeded_electra("small", self.work / "small")
        seconds: dict[int, list[float]] = {1: [], 2: []}
        for count in (1, 2) * 3:
            command = self.train(model, self.questions, "--recipe disc --max-steps 3 --threads 1")
            subprocess.run(["mpirun", "-n", str(count), *command], capture_output=True, check=True)
            seconds[count].append(self.log()[-1]["seconds"])
        one, two = map(statistics.median, seconds.values())
        print(
            f"Three steps take {one:.1f} s on one rank and {two:.1f} s on two: {one / two:.2f} times", seconds
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", choices=["memory", "growth", "ranks"])
    parser.add_argument("--data", type=Path, required=True, help="the folder of public data sets")
    parser.add_argument("--program", type=Path, default=Path("build/legere"))
    parser.add_argument("--work", type=Path, default=Path("build/long-runs"))
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    runs = Runs(arguments)
    for job in arguments.jobs:
        {"memory": runs.memory, "growth": runs.growth, "ranks": runs.ranks}[job]()


if __name__ == "__main__":
    main()
