"""Compares the program with transformers on released checkpoints, and loads in transformers what it saves.

With --data, the first questions of ReCAM and SQuAD join the fixtures' own. --whole-recam instead scores
all of ReCAM Task 1 dev on both sides, without fine-tuning.
"""

import argparse
import gzip
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from make_model_fixtures import CLOZE, FAMILIES, FIXTURES, SPAN, write_checkpoint
from reference import Example, Reader, read_lines, write_lines
from safetensors.torch import load_file

RELEASED = [
    ("distilbert/distilbert-base-cased-distilled-squad", "span"),
    ("deepset/roberta-base-squad2", "span"),
    ("FacebookAI/roberta-base", "masked-lm"),
    ("google-bert/bert-base-uncased", "masked-lm"),
    ("albert/albert-base-v2", "masked-lm"),
]
TOLERANCE = 1e-4


class Program:
    def __init__(self, path: Path, scratch: Path) -> None:
        self.path = path
        self.scratch = scratch

    def run(self, command: str, model: str, head: str, examples: list[Example], *flags: str) -> str:
        data = self.scratch / "data.jsonl"
        write_lines(data, examples)
        arguments = [
            command,
            "--model",
            model,
            "--head",
            head,
            "--data",
            str(data),
            "--precision",
            "fp32",
            *flags,
        ]
        return subprocess.run([self.path, *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout

    def predict(self, model: str, head: str, examples: list[Example]) -> list[Example]:
        output = self.run("predict", model, head, examples, "--whole-words", "off")
        return [json.loads(line) for line in output.splitlines()]


def report(label: str, differences: list[float], same_texts: bool = True) -> bool:
    passed = same_texts and all(difference < TOLERANCE for difference in differences)
    print(f"{'ok  ' if passed else 'FAIL'} {label}: largest difference {max(differences):.1e}", flush=True)
    return passed


def agrees(label: str, reader: Reader, examples: list[Example], lines: list[Example]) -> bool:
    differences = []
    same_texts = True
    for example, line in zip(examples, lines, strict=True):
        if reader.head == "span":
            score, text = reader.best_span(example)
            differences.append(abs(score - line["score"]))
            same_texts &= text == line["answer"]
        else:
            differences += [
                abs(a - b) for a, b in zip(reader.cloze_logits(example), line["logits"], strict=True)
            ]
    return report(label, differences, same_texts)


def exact(reader: Reader) -> Reader:
    """In fp64. On released weights, PyTorch's own rounding in fp32 can take most of the tolerance."""
    reader.model.double()
    return reader


def compare_released(program: Program, data: Path | None) -> list[bool]:
    cloze, span = list(CLOZE), list(SPAN)
    if data:
        cloze += read_lines(data / "recam" / "Task_1_dev.jsonl.gz")[:3]
        paragraphs = json.loads(gzip.decompress((data / "squad" / "dev-v1.1.json.gz").read_bytes()))["data"][
            0
        ]["paragraphs"]
        # Eight paragraphs together need several windows.
        context = " ".join(paragraph["context"] for paragraph in paragraphs[:8])
        span += [{"question": paragraphs[i]["qas"][0]["question"], "context": context} for i in (0, 7)]
    results = []
    for model, head in RELEASED:
        examples = span if head == "span" else cloze
        reader = exact(Reader(model, head, overlap=128 if head == "span" else 0))
        results.append(agrees(f"{model}, {head}", reader, examples, program.predict(model, head, examples)))
    return results


def compare_saved(program: Program) -> list[bool]:
    """Fine-tunes each family under each head, and asks both sides about the saved folder."""
    results = []
    for family in FAMILIES:
        for head in ("discriminator", "masked-lm", "span"):
            examples = SPAN if head == "span" else CLOZE
            saved = str(program.scratch / f"{family}-{head}")
            flags = ["--max-length", "72", "--overlap", "12", "--no-answer", "off", "--learning-rate", "1e-3"]
            program.run("train", str(FIXTURES / "models" / family), head, examples, "--out", saved, *flags)
            reader = Reader(saved, head, 72, 12)
            # The fixtures have no pooler to pass on.
            missing = [name for name in reader.loading["missing_keys"] if "pooler" not in name]
            if missing:
                print(f"FAIL saved {family}, {head}: transformers misses {missing}")
            results.append(
                agrees(f"saved {family}, {head}", reader, examples, program.predict(saved, head, examples))
                and not missing
            )
    return results


def compare_variants(program: Program) -> list[bool]:
    """Settings that no fixture has, in the legacy PyTorch format of Google's ELECTRA checkpoints."""
    variants: list[tuple[str, str, dict[str, Any]]] = [
        ("electra", "discriminator", {"embedding_size": 24}),
        ("albert", "masked-lm", {"num_hidden_groups": 2, "inner_group_num": 2, "hidden_act": "gelu"}),
        ("bert", "masked-lm", {"tie_word_embeddings": False, "hidden_act": "relu"}),
    ]
    results = []
    for family, head, changes in variants:
        folder = program.scratch / f"{family}-variant"
        write_checkpoint(family, folder, **changes)
        reader = Reader(str(folder), head, 80)
        weights = folder / "model.safetensors"
        torch.save(load_file(weights), folder / "pytorch_model.bin", _use_new_zipfile_serialization=False)
        weights.unlink()
        lines = program.predict(str(folder), head, CLOZE)
        results.append(agrees(f"{family} with {changes}", reader, CLOZE, lines))
    return results


def compare_shared_passage(program: Program, data: Path | None) -> list[bool]:
    examples = CLOZE + (read_lines(data / "recam" / "Task_1_dev.jsonl.gz")[:1] if data else [])
    results = []
    for model in ("FacebookAI/roberta-base", "google-bert/bert-base-uncased"):
        flags = ["--long-input", "shared-passage", "--max-length", "192"]
        lines = program.run("predict", model, "masked-lm", examples, *flags).splitlines()
        reader = exact(Reader(model, "masked-lm", 192))
        ours = [logit for line in lines for logit in json.loads(line)["logits"]]
        theirs = [logit for example in examples for logit in reader.shared_passage_logits(example)]
        results.append(
            report(f"{model}, shared passage", [abs(a - b) for a, b in zip(ours, theirs, strict=True)])
        )
    return results


def compare_whole_recam(program: Program, data: Path) -> list[bool]:
    model, head = "FacebookAI/roberta-base", "masked-lm"
    examples = read_lines(data / "recam" / "Task_1_dev.jsonl.gz")
    ours = [line["choice"] for line in program.predict(model, head, examples)]
    reader = Reader(model, head)
    theirs = [int(torch.tensor(reader.cloze_logits(example)).argmax()) for example in examples]
    scores = [
        100 * sum(c == e["label"] for c, e in zip(side, examples, strict=True)) / len(examples)
        for side in (ours, theirs)
    ]
    differing = sum(a != b for a, b in zip(ours, theirs, strict=True))
    print(f"accuracy: legere {scores[0]:.2f}, transformers {scores[1]:.2f}; {differing} choices differ")
    return [abs(scores[0] - scores[1]) <= 0.5]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, required=True)
    parser.add_argument("--data", type=Path, help="the folder of public data sets")
    parser.add_argument("--whole-recam", action="store_true")
    arguments = parser.parse_args()
    if arguments.whole_recam and not arguments.data:
        parser.error("--whole-recam needs --data")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        program = Program(arguments.program.resolve(), Path(scratch))
        if arguments.whole_recam:
            results = compare_whole_recam(program, arguments.data)
        else:
            torch.manual_seed(0)
            results = compare_saved(program) + compare_variants(program)
            results += compare_released(program, arguments.data) + compare_shared_passage(
                program, arguments.data
            )
    print(f"{sum(results)} passed, {len(results) - sum(results)} failed")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
