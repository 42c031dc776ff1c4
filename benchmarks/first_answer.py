"""Loads a span model in transformers, answers the first question of a file, and prints the best score."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

checkpoint, data = sys.argv[1:]
example = json.loads(Path(data).read_text(encoding="utf-8").splitlines()[0])
inputs = AutoTokenizer.from_pretrained(checkpoint)(
    example["question"], example["context"], return_tensors="pt"
)
with torch.inference_mode():
    output = AutoModelForQuestionAnswering.from_pretrained(checkpoint)(**inputs)
passage = [i for i, side in enumerate(inputs.sequence_ids()) if side == 1]
scores = output.start_logits[0, passage, None] + output.end_logits[0, None, passage]
print(json.dumps({"score": float(scores[torch.ones_like(scores).bool().triu().tril(63)].max())}))
