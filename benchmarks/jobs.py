"""The jobs of compare_cpu.py. Each gives rows of its table, with the outputs checked."""

import gzip
import json
import math
import statistics
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import peers
import tokenizers
import torch
import transformers
from contest import Process, Turn, by_turns, run_process, serving, timed
from report import Entry, Row
from workloads import (
    PASSAGE,
    Sample,
    batches_of,
    read_typical,
    read_workload,
    samples_of,
    scores_of,
    seeded_electra,
)

sys.path.insert(0, str(Path(__file__).parent.parent / "tests" / "oracles"))
from reference import Example, Reader, read_lines, write_lines

# Of the root mean square difference from PyTorch's fp32 outputs, as a share of their standard deviation.
TOLERANCES = {"fp32": 0.002, "bf16": 0.5, "int8": 0.5}
BYTES = {"fp32": 4, "bf16": 2, "int8": 1}
TOKENIZERS = {
    "WordPiece": "google-bert/bert-base-uncased",
    "byte-level BPE": "FacebookAI/roberta-base",
    "Unigram": "albert/albert-base-v2",
}


def has_native_bf16() -> bool:
    return "avx512_bf16" in Path("/proc/cpuinfo").read_text(encoding="utf-8").split()


def timed_reply(reply: Callable[[], Any]) -> tuple[float, Any]:
    done = reply()
    return done["seconds"], done["outputs"]


class Jobs:
    def __init__(self, arguments: Namespace) -> None:
        self.arguments = arguments
        arguments.work.mkdir(parents=True, exist_ok=True)
        self.expected: dict[str, list[float]] = {}  # For each size, from PyTorch in fp32.
        self.clock = time.process_time if arguments.cpu_clock else time.perf_counter

    def cache(self, size: str) -> Path:
        folder: Path = self.arguments.work / size.strip("/").replace("/", "--")
        folder.mkdir(exist_ok=True)
        return folder

    def checkpoint(self, size: str) -> str:
        return self.arguments.model or seeded_electra(size, self.cache(size) / "checkpoint")

    def written(self, examples: list[Example]) -> Path:
        path: Path = self.arguments.work / "data.jsonl"
        write_lines(path, examples)
        return path

    def throughput(self, model: Any, examples: list[Example], *flags: Any) -> list[Any]:
        program = self.arguments.build / "benchmarks" / "throughput"
        command = [program, "--model", model, "--data", self.written(examples), *flags]
        return command + ["--threads", self.arguments.threads] + ["--cpu-clock"] * self.arguments.cpu_clock

    def fastest(self, settings: Iterator[peers.Setting], samples: list[Sample]) -> tuple[str, Turn]:
        """Tries each setting, once it has compiled and allocated, and returns the best."""
        trials = []
        for setting in settings:
            turn = partial(timed, partial(setting.run, batches_of(samples, setting.batch_size)), self.clock)
            trials.append((setting.name, turn))
            if setting.needs_warming:
                turn()
        if len(trials) == 1:
            return trials[0]
        times = by_turns(dict(trials), 2)  # On a shared machine, one slow moment could rule out the best.
        return min(trials, key=lambda trial: times[trial[0]][0])

    def contest(
        self,
        row: Row,
        ours: Entry,
        our_turn: Turn,
        offers: dict[str, Iterator[peers.Setting]],
        samples: list[Sample],
    ) -> list[Any]:
        """Adds an entry to the row for each runner, and returns their outputs."""
        row.entries.append(ours)
        runners = {ours.name: our_turn}
        for name, settings in offers.items():
            if name.lower().replace(" ", "-") in self.arguments.peers:
                try:
                    setting, runners[name] = self.fastest(settings, samples)
                    row.entries.append(Entry(name, 0, setting))
                except peers.NotRun as reason:
                    row.not_run[name] = str(reason)
        results = by_turns(runners, self.arguments.turns)
        for entry in row.entries:
            entry.value = sum(len(sample.window.ids) for sample in samples) / results[entry.name][0]
        return [outputs for _, outputs in results.values()]

    def prepare(
        self, size: str, precision: str, task: str, questions: int
    ) -> tuple[Reader, list[Example], peers.Subject]:
        checkpoint = self.checkpoint(size)
        reader = Reader(checkpoint, *(("span", 512, 128) if task == "span" else ("discriminator",)))
        examples = read_typical(task, self.arguments.data, self.arguments.questions or questions)
        if self.arguments.words:
            passage = PASSAGE[task]
            examples = [
                one | {passage: " ".join(one[passage].split()[: self.arguments.words])} for one in examples
            ]
        calibration = batches_of(samples_of(reader, read_workload(task, self.arguments.data, 7))[::5], 1)
        threads = self.arguments.threads
        return (
            reader,
            examples,
            peers.Subject(reader.model, checkpoint, precision, threads, self.cache(size), calibration),
        )

    def predict(self, size: str, precision: str) -> Row:
        row = Row(f"Prediction, {precision}, {size}", "tokens/s")
        reader, examples, subject = self.prepare(
            size, precision, self.arguments.task, 4 if size == "small" else 2
        )
        samples = samples_of(reader, examples)
        offers = {name: offer(subject) for name, offer in peers.PREDICTORS.items()}
        with serving(self.throughput(subject.checkpoint, examples, "--precision", precision)) as (
            kernels,
            reply,
        ):
            reply()
            ours, *theirs = self.contest(
                row, Entry("legere", 0, kernels), partial(timed_reply, reply), offers, samples
            )
        if size not in self.expected:
            encoder, batches = peers.Encoder(reader.model, "eager"), batches_of(samples, 1)
            with torch.inference_mode():
                self.expected[size] = scores_of(
                    reader, samples, [(one, encoder(one.ids, one.types)) for one in batches]
                )
        expected = self.expected[size]
        found = [
            [value for output in ours for value in output],
            *(scores_of(reader, samples, one) for one in theirs),
        ]
        spread = statistics.pstdev(expected) or abs(expected[0])
        for entry, scores in zip(row.entries, found, strict=True):
            error = math.dist(scores, expected) / math.sqrt(len(expected)) / spread
            entry.check, entry.passed = f"error {error:.2g}", error <= TOLERANCES[precision]
        return row

    def train(self, size: str, precision: str) -> Row:
        row = Row(f"Training, {precision}, {size}", "tokens/s")
        theirs = precision
        if precision == "int8":  # PyTorch has no training in it on a CPU, so it takes its fastest.
            precision, theirs = "int8-training", "bf16" if has_native_bf16() else "fp32"
        reader, examples, subject = self.prepare(size, theirs, "cloze", 2 if size == "small" else 1)
        samples = samples_of(reader, examples)
        offers = {
            "PyTorch": peers.pytorch_training(subject, samples, compiled=False),
            "PyTorch compiled": peers.pytorch_training(subject, samples, compiled=True),
        }
        flags = ["--precision", precision, "--train", "--steps", 2, "--batch-size", len(samples)]
        with serving(self.throughput(subject.checkpoint, examples, *flags)) as (kernels, reply):
            losses: list[float] = []

            def our_turn() -> tuple[float, Any]:
                done = reply()  # A fit's first step also allocates its buffers, as the peer's warm-up has.
                losses.extend(done["outputs"])
                return done["laps"][2] - done["laps"][1], losses

            outputs = self.contest(row, Entry("legere", 0, kernels), our_turn, offers, samples)
        # The first step starts from the same weights on all sides, but draws other dropout masks.
        for entry, own in zip(row.entries, outputs, strict=True):
            entry.check = f"loss {own[0]:.3f}, then {own[1]:.3f}"
            entry.passed = all(abs(own[0] - other[0]) < 0.1 for other in outputs)
        return row

    def answer(self, size: str, precision: str, data: Path) -> Process:
        out = self.arguments.work / "answers.jsonl"
        command = [
            self.arguments.build / "legere",
            "predict",
            "--model",
            self.checkpoint(size),
            "--data",
            data,
            "--out",
            out,
        ]
        command += [
            "--device",
            "cpu",
            "--precision",
            precision,
            "--threads",
            self.arguments.threads,
            "--whole-words",
            "off",
        ]
        return run_process(command, self.arguments.cpu_clock, out)

    def answer_in_transformers(self, size: str, data: Path) -> Process:
        script = Path(__file__).parent / "first_answer.py"
        return run_process([sys.executable, script, self.checkpoint(size), data], self.arguments.cpu_clock)

    def squad_question(self, paragraphs: int) -> Path:
        """The first of SQuAD dev, on its own paragraph and those that follow."""
        articles = json.loads(
            gzip.decompress((self.arguments.data / "squad" / "dev-v1.1.json.gz").read_bytes())
        )["data"]
        own = [paragraph for article in articles for paragraph in article["paragraphs"]][:paragraphs]
        return self.written(
            [{"question": own[0]["qas"][0]["question"], "context": " ".join(one["context"] for one in own)}]
        )

    def start(self, size: str) -> Row:
        data = self.squad_question(1)

        def turn(run: Callable[[], Process]) -> tuple[float, Any]:
            done = run()
            return done.seconds, done.score

        runners: dict[str, Turn] = {
            "legere": partial(turn, partial(self.answer, size, "fp32", data)),
            "transformers": partial(turn, partial(self.answer_in_transformers, size, data)),
        }
        by_turns(runners, 1)  # Brings their files into the page cache.
        results = by_turns(runners, self.arguments.turns)
        agree = abs(results["legere"][1] - results["transformers"][1]) < 1e-3
        entries = [
            Entry(name, seconds, "fp32", f"score {score:.4f}", agree)
            for name, (seconds, score) in results.items()
        ]
        return Row(f"Start to first answer, {size}", "s", entries)

    def memory(self, size: str, precision: str) -> Row:
        model = transformers.AutoModelForQuestionAnswering.from_pretrained(self.checkpoint(size))
        bound = 1.5 * model.num_parameters() * BYTES[precision] / 1e6 + 200
        short = self.answer(size, precision, self.squad_question(1)).megabytes
        long = self.answer(size, precision, self.squad_question(self.arguments.paragraphs)).megabytes
        setting = f"one paragraph; {long:,.0f} MB on {self.arguments.paragraphs}"
        row = Row(
            f"Peak memory, {precision}, {size}",
            "MB",
            [Entry("legere", short, setting, f"bound {bound:,.0f} MB", max(short, long) <= bound)],
        )
        if precision == "fp32":
            theirs = self.answer_in_transformers(size, self.squad_question(1))
            row.entries.append(Entry("transformers", theirs.megabytes, "one paragraph"))
        return row

    def tokenize(self, kind: str) -> Row:
        folder = self.cache(f"tokenizer {kind}")
        if not (folder / "tokenizer.json").exists():
            transformers.AutoTokenizer.from_pretrained(TOKENIZERS[kind]).save_pretrained(folder)
        peer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        examples = read_lines(self.arguments.data / "recam" / "Task_1_dev.jsonl.gz")[
            : self.arguments.questions
        ]
        work = partial(
            peer.encode_batch, [example["article"] for example in examples], add_special_tokens=False
        )
        with serving(self.throughput(folder, examples, "--tokenize")) as (_, reply):
            runners: dict[str, Turn] = {
                "legere": partial(timed_reply, reply),
                "tokenizers": partial(timed, work, self.clock),
            }
            by_turns(runners, 1)
            results = by_turns(runners, self.arguments.turns)
        expected = [
            [
                value
                for token, offsets in zip(one.ids, one.offsets, strict=True)
                for value in (token, *offsets)
            ]
            for one in results["tokenizers"][1]
        ]
        wrong = sum(ours != theirs for ours, theirs in zip(results["legere"][1], expected, strict=True))
        tokens = sum(map(len, expected)) / 3
        return Row(
            f"Tokenizing, {kind}",
            "tokens/s",
            [
                Entry(
                    "legere",
                    tokens / results["legere"][0],
                    "",
                    f"{wrong} of {len(expected)} texts differ",
                    wrong == 0,
                ),
                Entry(
                    "tokenizers", tokens / results["tokenizers"][0], f"{tokenizers.__version__}, encode_batch"
                ),
            ],
        )
