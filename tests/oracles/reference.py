"""legere's reading rules, restated on transformers' own models, tokenizers and losses.

Sequences run one at a time, unpadded, in the model's precision. The fixtures, the comparison on released
checkpoints and the benchmark's peer all come from here.
"""

import gzip
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

Example = dict[str, Any]
PLACEHOLDER = "@placeholder"


def read_lines(path: Path) -> list[Example]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
        return [json.loads(line) for line in file if line.strip()]


def write_lines(path: Path, examples: Sequence[Example]) -> None:
    path.write_text(
        "".join(json.dumps(example, ensure_ascii=False) + "\n" for example in examples), encoding="utf-8"
    )


def options_of(example: Example) -> list[str]:
    return [str(example[key]) for key in sorted(example) if key.startswith("option_")]


@dataclass
class Window:
    ids: list[int]
    types: list[int]
    read: list[int]  # Cloze: the option's positions. Span: the passage's.
    offsets: list[tuple[int, int]]


class Reader:
    """One checkpoint under one head: "span", "masked-lm" or "discriminator"."""

    def __init__(self, name: str, head: str, max_length: int = 512, overlap: int = 0) -> None:
        self.head = head
        self.max_length = max_length
        self.overlap = overlap
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, split_special_tokens=True)
        config = transformers.AutoConfig.from_pretrained(name)
        own_discriminator = head == "discriminator" and config.model_type != "electra"
        model_class = {
            "span": transformers.AutoModelForQuestionAnswering,
            "masked-lm": transformers.AutoModelForMaskedLM,
            "discriminator": transformers.AutoModel
            if own_discriminator
            else transformers.AutoModelForPreTraining,
        }[head]
        self.model, self.loading = model_class.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True
        )
        if own_discriminator:
            self.borrow_discriminator(Path(name))
        if config.model_type == "albert" and head == "masked-lm":
            # ALBERT's released files hold the trained output bias and, under the decoder's name, a twin of
            # zeros. transformers 5 uses the twin; the model as trained, and legere, use the bias.
            self.model.predictions.decoder.bias = self.model.predictions.bias
        self.model.eval()

    def borrow_discriminator(self, folder: Path) -> None:
        """Only ELECTRA has this head in transformers; put its module on another encoder."""
        config = self.model.config
        activation = getattr(config, "hidden_act", None) or config.activation
        head = transformers.models.electra.modeling_electra.ElectraDiscriminatorPredictions(
            transformers.ElectraConfig(hidden_size=config.hidden_size, hidden_act=activation)
        )
        stored = load_file(folder / "model.safetensors")
        head.load_state_dict(
            {name: stored[f"discriminator_predictions.{name}"] for name in head.state_dict()}
        )
        self.model.discriminator_predictions = head

    def inputs(self, window: Window) -> dict[str, Any]:
        inputs = {"input_ids": torch.tensor([window.ids])}
        if self.model.config.model_type != "distilbert":
            inputs["token_type_ids"] = torch.tensor([window.types])
        return inputs

    def pair_windows(self, question: str, passage: str, max_length: int) -> list[Window]:
        """The tokenizer's own overflowing windows."""
        batch = self.tokenizer(
            question,
            passage,
            truncation="only_second",
            max_length=max_length,
            stride=self.overlap,
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
            return_token_type_ids=True,
        )
        return [
            Window(
                ids,
                batch["token_type_ids"][i],
                [position for position, side in enumerate(batch.sequence_ids(i)) if side == 1],
                batch["offset_mapping"][i],
            )
            for i, ids in enumerate(batch["input_ids"])
        ]

    def span_windows(self, example: Example) -> list[Window]:
        return self.pair_windows(example["question"].lstrip(), example["context"], self.max_length)

    def span_logits(self, window: Window) -> Any:
        """[tokens, 2]"""
        output = self.model(**self.inputs(window))
        return torch.stack([output.start_logits[0], output.end_logits[0]], dim=1)

    def best_span(self, example: Example, longest: int = 64) -> tuple[float, str]:
        """By brute force over all windows, with no regard for word boundaries."""
        best = (-float("inf"), "")
        for window in self.span_windows(example):
            logits = self.span_logits(window).tolist()
            text = example["context"]
            visible = [i for i in window.read if text[slice(*window.offsets[i])].strip()]
            score, start, end = max(
                (logits[s][0] + logits[e][1], s, e) for s in visible for e in visible if 0 <= e - s < longest
            )
            best = max(best, (score, text[window.offsets[start][0] : window.offsets[end][1]].strip()))
        return best

    def span_losses(self, example: Example) -> list[Any]:
        losses = []
        for window in self.span_windows(example):
            start = end = 0
            if example["answers"]["text"]:
                begin = example["answers"]["answer_start"][0]
                finish = begin + len(example["answers"]["text"][0])
                starts = [i for i in window.read if window.offsets[i][0] <= begin]
                ends = [i for i in window.read if window.offsets[i][1] >= finish]
                if starts and ends:
                    start, end = starts[-1], ends[0]
            targets = {"start_positions": torch.tensor([start]), "end_positions": torch.tensor([end])}
            losses.append(self.model(**self.inputs(window), **targets).loss)
        return losses

    def cloze_windows(self, example: Example) -> list[list[Window]]:
        """For each option, its windows. All options see the same fragments."""
        options = options_of(example)
        at = example["question"].index(PLACEHOLDER)
        filled = [example["question"].replace(PLACEHOLDER, option) for option in options]
        lengths = [len(self.tokenizer(text, add_special_tokens=False)["input_ids"]) for text in filled]
        result = []
        for option, text, length in zip(options, filled, lengths, strict=True):
            windows = self.pair_windows(text, example["article"], self.max_length - max(lengths) + length)
            for window in windows:
                window.read = [
                    i
                    for i, (begin, end) in enumerate(window.offsets[: length + 1])
                    if max(begin, at) < min(end, at + len(option))
                ]
            result.append(windows)
        return result

    def cloze_scores(self, windows: Sequence[Sequence[Window]]) -> list[Any]:
        """For each option, its best window's score; higher is better."""
        passes: dict[tuple[int, ...], Any] = {}

        def score(window: Window) -> Any:
            if self.head == "discriminator":
                hidden = self.model.base_model(**self.inputs(window)).last_hidden_state[0]
                return -self.model.discriminator_predictions(hidden[window.read].mean(dim=0))
            ids = [self.tokenizer.mask_token_id if i in window.read else t for i, t in enumerate(window.ids)]
            if tuple(ids) not in passes:
                logits = self.model(**self.inputs(Window(ids, window.types, [], []))).logits[0]
                passes[tuple(ids)] = logits[window.read].log_softmax(dim=1)
            return sum(passes[tuple(ids)][j, window.ids[i]] for j, i in enumerate(window.read))

        return [torch.stack([score(window) for window in own]).max() for own in windows]

    def cloze_logits(self, example: Example) -> list[float]:
        sign = -1 if self.head == "discriminator" else 1
        return [sign * float(score) for score in self.cloze_scores(self.cloze_windows(example))]

    def shared_passage_logits(self, example: Example) -> list[float]:
        """For the masked-LM head. Each window is one sequence, with its own positions and attention mask."""
        mask = self.tokenizer.mask_token_id
        single = self.cloze_windows(example | {key: "a" for key in example if key.startswith("option_")})[0]
        copies = [own[0] for own in self.cloze_windows(example)]
        first_position = 2 if self.model.config.model_type == "roberta" else 0
        passage_at = self.pair_windows(example["question"].replace(PLACEHOLDER, "a"), "a", 512)[0].read[0]
        scores = []
        for trunk in single:
            row = []
            for copy in copies:
                length = passage_at + len(copy.read) - len(trunk.read)
                ids = [mask if i in trunk.read else t for i, t in enumerate(trunk.ids)]
                ids += [mask if i in copy.read else t for i, t in enumerate(copy.ids[:length])]
                size = len(trunk.ids)
                sees = torch.ones(len(ids), len(ids), dtype=torch.bool)
                sees[:size, size:] = sees[size:, :passage_at] = False
                logits = self.model(
                    **self.inputs(Window(ids, trunk.types + [0] * length, [], [])),
                    position_ids=torch.tensor([[*range(size), *range(length)]]) + first_position,
                    attention_mask=torch.where(sees, 0.0, -1e30).to(self.model.dtype)[None, None],
                ).logits[0, size:]
                row.append(sum(logits[i].log_softmax(dim=0)[copy.ids[i]] for i in copy.read))
            scores.append(torch.stack(row))
        return [float(score) for score in torch.stack(scores).amax(dim=0)]

    def cloze_losses(self, example: Example) -> list[Any]:
        windows = self.cloze_windows(example)
        gold = example["label"]
        if self.head == "masked-lm":
            return [-self.cloze_scores([windows[gold]])[0] / len(windows[gold][0].read)]
        return [
            torch.nn.functional.binary_cross_entropy_with_logits(-score, torch.tensor(float(option != gold)))
            for option, score in enumerate(self.cloze_scores(windows))
        ]

    def mean_loss(self, examples: Sequence[Example]) -> Any:
        losses = self.span_losses if self.head == "span" else self.cloze_losses
        return torch.stack([loss for example in examples for loss in losses(example)]).mean()

    def named_parameters(self) -> dict[str, Any]:
        """Under the names that a checkpoint with a head gives them."""
        prefix = self.model.base_model_prefix + "." if self.model.base_model is self.model else ""
        return {
            name if name.startswith("discriminator") else prefix + name: parameter
            for name, parameter in self.model.named_parameters()
            if "pooler" not in name
        }
