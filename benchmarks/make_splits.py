"""Writes the splits on which the tables of docs/papers.md and docs/beyond.md are measured.

task1_train.jsonl, task2_train.jsonl   ReCAM's trial sets, less the questions that they share with a dev set
task1_dev.jsonl, task2_dev.jsonl       ReCAM's dev sets
task1_flipped.jsonl                    150 of Task 1's; each fifth has a wrong label, and "flipped" in its id
task1_few.jsonl                        the first 180 of task1_train.jsonl
bare_questions.jsonl                   all other questions of both training sets, without their passages
doc2dial_train.json                    the validation dialogues of six documents in ten
doc2dial_tune.json                     the first of each seventh and eighth
doc2dial_held_out.json                 the first two of each ninth and tenth
"""

import argparse
import gzip
import json
import math
from pathlib import Path
from typing import Any


def read(path: Path) -> str:
    return gzip.decompress(path.read_bytes()).decode()


def write_recam(data: Path, out: Path, passage_share: float, dev_questions: int | None) -> None:
    def examples(task: int, split: str) -> list[dict[str, Any]]:
        lines = read(data / f"recam/Task_{task}_{split}.jsonl.gz").split("\n")
        return [json.loads(line) for line in lines if line.strip()]

    def write(name: str, kept: list[dict[str, Any]]) -> None:
        with (out / name).open("w") as file:
            for example in kept:
                words = example["article"].split(" ")
                article = " ".join(words[: math.ceil(len(words) * passage_share)])
                print(json.dumps(example | {"article": article}), file=file)

    dev = {task: examples(task, "dev") for task in (1, 2)}
    # Each model is also scored on the other task, so it must have seen neither dev set.
    in_dev = {example["question"] for example in dev[1] + dev[2]}
    train = {
        task: [each for each in examples(task, "trial") if each["question"] not in in_dev] for task in dev
    }
    for task in (1, 2):
        write(f"task{task}_train.jsonl", train[task])
        write(f"task{task}_dev.jsonl", dev[task][:dev_questions])
    write("task1_few.jsonl", train[1][:180])
    write("bare_questions.jsonl", [example | {"article": ""} for example in train[1][180:] + train[2]])

    noisy = examples(1, "trial")[:150]
    for i in range(0, len(noisy), 5):
        noisy[i] |= {"id": f"flipped-{i}", "label": (noisy[i]["label"] + 1 + i // 5 % 4) % 5}
    write("task1_flipped.jsonl", noisy)


def write_doc2dial(data: Path, out: Path) -> None:
    domains = json.loads(read(data / "doc2dial/doc2dial_dial_validation.json.gz"))["dial_data"]
    documents = sorted((domain, name) for domain in domains for name in domains[domain])
    splits: dict[str, dict[str, Any]] = {"train": {}, "tune": {}, "held_out": {}}
    for i, (domain, name) in enumerate(documents):
        split = {6: "tune", 7: "tune", 8: "held_out", 9: "held_out"}.get(i % 10, "train")
        dialogues = domains[domain][name]
        splits[split].setdefault(domain, {})[name] = dialogues[: {"tune": 1, "held_out": 2}.get(split)]
    for split, dialogues in splits.items():
        (out / f"doc2dial_{split}.json").write_text(json.dumps({"dial_data": dialogues}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the folder of public data sets")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument(
        "--passage-share", type=float, default=1, help="of each ReCAM passage's words to keep"
    )
    parser.add_argument("--dev-questions", type=int, help="to keep of each ReCAM dev set (default: all)")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    write_recam(arguments.data, arguments.out, arguments.passage_share, arguments.dev_questions)
    write_doc2dial(arguments.data, arguments.out)


if __name__ == "__main__":
    main()
