"""The checkpoints and texts of the comparisons, and the scores that legere reports for them."""

import gzip
import json
import sys
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
import transformers

sys.path.insert(0, str(Path(__file__).parent.parent / "tests" / "oracles"))
from reference import Example, Reader, Window, read_lines

PASSAGE = {"cloze": "article", "span": "context"}
SIZES = {
    "base": {"hidden_size": 768, "embedding_size": 768, "num_attention_heads": 12, "intermediate_size": 3072},
    "small": {},
    "large": {
        "hidden_size": 1024,
        "embedding_size": 1024,
        "num_attention_heads": 16,
        "intermediate_size": 4096,
        "num_hidden_layers": 24,
    },
}


@dataclass
class Sample:
    window: Window
    example: int
    target: float  # Cloze: 1 for a wrong option.


@dataclass
class Batch:
    members: list[int]
    ids: Any
    types: Any


def seeded_electra(size: str, folder: Path) -> str:
    """With both heads. Speed does not depend on the values of the weights."""
    if not (folder / "tokenizer.json").exists():
        torch.manual_seed(0)
        model = transformers.ElectraForPreTraining(transformers.ElectraConfig(**SIZES[size]))
        model.qa_outputs = torch.nn.Linear(model.config.hidden_size, 2)
        model.save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased").save_pretrained(folder)
    return str(folder)


def read_questions(task: str, data: Path) -> list[Example]:
    if task == "cloze":
        examples = read_lines(data / "recam" / "Task_1_dev.jsonl.gz")
    else:
        documents = json.loads(gzip.decompress((data / "doc2dial" / "doc2dial_doc.json.gz").read_bytes()))[
            "doc_data"
        ]
        examples = [
            {
                "question": line["question"],
                "context": documents[line["domain"]][line["title"]]["doc_text"],
                "answers": {key: [line["answers"][0][key]] for key in ("text", "answer_start")},
            }
            for line in read_lines(data / "doc2dial" / "validation_rc_expected.jsonl.gz")
        ]
    return examples


def read_workload(task: str, data: Path, count: int) -> list[Example]:
    """Questions spread evenly over the data set."""
    examples = read_questions(task, data)
    return examples[:: len(examples) // count][:count]


def read_typical(task: str, data: Path, count: int) -> list[Example]:
    """Questions at even quantiles of their passages' lengths, so that a few stand for the data set."""
    examples = sorted(read_questions(task, data), key=lambda one: len(one[PASSAGE[task]]))
    return [examples[len(examples) * (2 * i + 1) // (2 * count)] for i in range(count)]


def samples_of(reader: Reader, examples: list[Example]) -> list[Sample]:
    if reader.head == "span":
        return [
            Sample(window, i, 0)
            for i, example in enumerate(examples)
            for window in reader.span_windows(example)
        ]
    return [
        Sample(windows[0], i, float(option != example["label"]))
        for i, example in enumerate(examples)
        for option, windows in enumerate(reader.cloze_windows(example))
    ]


def batches_of(samples: list[Sample], size: int) -> list[Batch]:
    """Longest first. A batch's sequences are equally long, so no peer pays for padding or for a mask."""

    def length(i: int) -> int:
        return len(samples[i].window.ids)

    batches = []
    for _, group in groupby(sorted(range(len(samples)), key=length, reverse=True), key=length):
        equals = list(group)
        for members in (equals[first : first + size] for first in range(0, len(equals), size)):
            windows = [samples[i].window for i in members]
            ids, types = torch.tensor([w.ids for w in windows]), torch.tensor([w.types for w in windows])
            batches.append(Batch(members, ids, types))
    return batches


def scores_of(reader: Reader, samples: list[Sample], outputs: list[tuple[Batch, Any]]) -> list[float]:
    """From the encoder's output for each batch: each option's logit, or each question's best span score."""
    hidden = {i: rows for batch, own in outputs for i, rows in zip(batch.members, own, strict=True)}
    best: dict[int, float] = {}
    with torch.no_grad():
        for i, sample in enumerate(samples):
            rows = torch.as_tensor(hidden[i]).float()[sample.window.read]
            if reader.head == "span":
                start, end = reader.model.qa_outputs(rows).T
                legal = torch.ones(len(start), len(end), dtype=torch.bool).triu().tril(63)
                score = float((start[:, None] + end[None])[legal].max())
                best[sample.example] = max(score, best.get(sample.example, score))
            else:
                best[i] = float(reader.model.discriminator_predictions(rows.mean(dim=0)))
    return list(best.values())
