"""Writes tests/fixtures/data/exported: cloze.jsonl and span.jsonl as datasets and pandas export them.

It needs `pip install datasets`.
"""

import json
from pathlib import Path

import datasets
import pandas

FOLDER = Path(__file__).parent.parent / "fixtures" / "data"


def main() -> None:
    out = FOLDER / "exported"
    out.mkdir(exist_ok=True)
    for task in ("cloze", "span"):
        records = [json.loads(line) for line in (FOLDER / f"{task}.jsonl").read_text("utf-8").splitlines()]
        dataset = datasets.Dataset.from_list(records)
        dataset.to_json(out / f"{task}_datasets.jsonl")
        dataset.to_csv(out / f"{task}_datasets.csv")
        (out / f"{task}_to_dict.json").write_text(json.dumps(dataset.to_dict()))
        frame = pandas.DataFrame(records)
        frame.to_json(out / f"{task}_pandas.json")
        frame.to_csv(out / f"{task}_pandas.csv")
        frame.to_csv(out / f"{task}_pandas.tsv", sep="\t", index=False, encoding="utf-8-sig")
        if task == "span":
            dataset.flatten().to_csv(out / "span_flattened.csv")


if __name__ == "__main__":
    main()
