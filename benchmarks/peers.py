"""The peers of compare_cpu.py. Each offers settings to try, and is timed on its encoder alone.

Exports and compiled graphs are kept in a folder, so only the first run pays for them.
"""

import copy
import os
import queue
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy
import torch
import transformers
from workloads import Batch, Sample

# Left to themselves, these two report their use to their makers.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]


class NotRun(Exception):
    """Says why a peer cannot do a job."""


@dataclass
class Setting:
    name: str
    batch_size: int
    run: Callable[[list[Batch]], list[Any]]  # Prediction gives each batch with its hidden states.
    needs_warming: bool = True


@dataclass
class Subject:
    model: Any  # transformers' own, with its head.
    checkpoint: str
    precision: str
    threads: int
    cache: Path
    calibration: list[Batch]

    @contextmanager
    def making(self, name: str) -> Iterator[Path]:
        """An export that is interrupted must not pass for a whole one."""
        partial_path = self.cache / f"partial-{name}"
        yield partial_path
        partial_path.rename(self.cache / name)


def fusable_attention(
    _: Any, query: Any, key: Any, value: Any, *unused: Any, scaling: float, **more: Any
) -> Any:
    """Attention spelled as ONNX Runtime's optimiser knows it. It fuses neither of transformers 5's own."""
    weights = (query @ key.transpose(2, 3) / (1 / scaling)).softmax(dim=-1)
    return (weights @ value).transpose(1, 2), None


def unmasked_attention(
    _: Any, query: Any, key: Any, value: Any, *unused: Any, scaling: float, dropout: float, **more: Any
) -> Any:
    """PyTorch's fused attention. When it is traced, transformers' own builds a mask that hides nothing."""
    mixed = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, dropout_p=dropout, scale=scaling
    )
    return mixed.transpose(1, 2), None


transformers.AttentionInterface.register("fusable", fusable_attention)
transformers.AttentionInterface.register("unmasked", unmasked_attention)


class Encoder(torch.nn.Module):
    def __init__(self, model: Any, attention: str) -> None:
        super().__init__()
        self.body = copy.deepcopy(model.base_model)
        self.body.set_attn_implementation(attention)
        self.eval()

    def forward(self, ids: Any, types: Any) -> Any:
        extra = {} if self.body.config.model_type == "distilbert" else {"token_type_ids": types}
        return self.body(input_ids=ids, **extra).last_hidden_state


def in_streams(
    subject: Subject, version: str, start: Callable[[int, int], Callable[[Batch], Any]]
) -> Iterator[Setting]:
    """`start(streams, threads of each)` gives a function that any thread may call on a batch."""
    shared = start(1, subject.threads)
    for size in (1, 5):
        yield Setting(
            f"{version}, batches of {size}",
            size,
            lambda batches: [(one, shared(one)) for one in batches],
            needs_warming=size == 1,
        )
    if subject.threads > 1:
        alone, pool = start(subject.threads, 1), ThreadPoolExecutor(subject.threads)
        name = f"{version}, batches of 1, a stream for each thread"
        yield Setting(name, 1, lambda batches: list(zip(batches, pool.map(alone, batches), strict=True)))


def pytorch(subject: Subject, compiled: bool) -> Iterator[Setting]:
    if subject.precision == "int8":
        raise NotRun("its int8 is left to the runtimes")
    encoder = Encoder(subject.model, "unmasked").to(
        torch.bfloat16 if subject.precision == "bf16" else torch.float32
    )
    if compiled:
        torch.compiler.reset()
        encoder = torch.compile(encoder, dynamic=True, options={"freezing": True})

    def infer(threads: int, batch: Batch) -> Any:
        if torch.get_num_threads() != threads:  # Each calling thread has a count of its own.
            torch.set_num_threads(threads)
        with torch.no_grad() if compiled else torch.inference_mode():
            return encoder(batch.ids, batch.types)

    settings = in_streams(subject, torch.__version__, lambda _, threads: partial(infer, threads))
    yield from islice(settings, 1 if compiled else None)  # Any other would compile again.


def onnx_runtime(subject: Subject) -> Iterator[Setting]:
    if subject.precision == "bf16":
        raise NotRun("it has no bf16 products on x86")
    import onnx
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    config = subject.model.config
    if not (subject.cache / "fp32.onnx").exists():
        with subject.making("fp32.onnx") as path:
            example = subject.calibration[0]
            torch.onnx.export(
                Encoder(subject.model, "fusable"),
                (example.ids, example.types),
                path,
                input_names=["ids", "types"],
                dynamic_axes={name: {0: "batch", 1: "length"} for name in ("ids", "types")},
                opset_version=17,
                dynamo=False,
            )
            fused = optimize_model(str(path), "bert", config.num_attention_heads, config.hidden_size)
            counts = fused.get_fused_operator_statistics()
            if counts["Attention"] + counts["MultiHeadAttention"] < config.num_hidden_layers:
                raise RuntimeError(f"ONNX Runtime's optimiser left attention unfused: {counts}")
            fused.save_model_to_file(str(path))
    if subject.precision == "int8" and not (subject.cache / "int8.onnx").exists():
        with subject.making("int8.onnx") as path:
            options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
            quantize_dynamic(subject.cache / "fp32.onnx", path, per_channel=True, extra_options=options)

    def start(_: int, threads: int) -> Callable[[Batch], Any]:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(subject.cache / f"{subject.precision}.onnx", options)
        names = [given.name for given in session.get_inputs()]
        return lambda batch: session.run(None, {name: getattr(batch, name).numpy() for name in names})[0]

    yield from in_streams(subject, onnxruntime.__version__, start)


def open_vino(subject: Subject) -> Iterator[Setting]:
    import openvino

    core = openvino.Core()
    stored = "int8" if subject.precision == "int8" else "fp32"
    if not (subject.cache / "openvino-fp32").exists():
        with subject.making("openvino-fp32") as folder:
            example = (subject.calibration[0].ids.repeat(2, 1), subject.calibration[0].types.repeat(2, 1))
            free = {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}
            exported = torch.export.export(
                Encoder(subject.model, "unmasked"), example, dynamic_shapes=(free, free)
            )
            model = openvino.convert_model(exported)
            openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)
    if not (subject.cache / f"openvino-{stored}").exists():
        import nncf

        with subject.making("openvino-int8") as folder:
            model = nncf.quantize(
                core.read_model(subject.cache / "openvino-fp32" / "model.xml"),
                nncf.Dataset([(batch.ids.numpy(), batch.types.numpy()) for batch in subject.calibration]),
                model_type=nncf.ModelType.TRANSFORMER,
                subset_size=len(subject.calibration),
            )
            openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)

    def start(streams: int, threads: int) -> Callable[[Batch], Any]:
        options: dict[str, Any] = {"NUM_STREAMS": streams, "INFERENCE_NUM_THREADS": streams * threads}
        if subject.precision != "int8":  # Beside int8 it may choose bf16 for the rest.
            options["INFERENCE_PRECISION_HINT"] = "bf16" if subject.precision == "bf16" else "f32"
        compiled = core.compile_model(subject.cache / f"openvino-{stored}" / "model.xml", "CPU", options)
        requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for _ in range(streams):
            requests.put(compiled.create_infer_request())

        def infer(batch: Batch) -> Any:
            request = requests.get()
            request.start_async((batch.ids.numpy(), batch.types.numpy()))
            request.wait()
            hidden = request.get_output_tensor().data.copy()
            requests.put(request)
            return hidden

        return infer

    yield from in_streams(subject, openvino.__version__.split("-")[0], start)


def ctranslate2_encoder(subject: Subject) -> Iterator[Setting]:
    """An ELECTRA without a projection of its embeddings is a BERT, and is converted as one."""
    import ctranslate2

    body = subject.model.base_model
    if body.config.model_type not in ("bert", "electra") or hasattr(body, "embeddings_project"):
        raise NotRun("it has no such encoder")
    if subject.precision == "bf16":
        raise NotRun("it has no bf16 on the CPU")
    if not (subject.cache / "ctranslate2").exists():
        with subject.making("ctranslate2") as folder, tempfile.TemporaryDirectory() as as_bert:
            sizes = (
                "vocab_size",
                "hidden_size",
                "num_hidden_layers",
                "num_attention_heads",
                "intermediate_size",
            )
            bert = transformers.BertModel(
                transformers.BertConfig(**{name: getattr(body.config, name) for name in sizes})
            )
            bert.load_state_dict(body.state_dict(), strict=False)  # All but the pooler.
            bert.save_pretrained(as_bert)
            transformers.AutoTokenizer.from_pretrained(subject.checkpoint).save_pretrained(as_bert)
            ctranslate2.converters.TransformersConverter(as_bert).convert(str(folder), force=True)

    def start(streams: int, threads: int) -> Callable[[Batch], Any]:
        encoder = ctranslate2.Encoder(
            str(subject.cache / "ctranslate2"),
            compute_type="int8_float32" if subject.precision == "int8" else "float32",
            inter_threads=streams,
            intra_threads=threads,
        )
        return lambda batch: numpy.array(
            encoder.forward_batch(batch.ids.tolist(), token_type_ids=batch.types.tolist()).last_hidden_state
        )

    yield from in_streams(subject, ctranslate2.__version__, start)


def pytorch_training(subject: Subject, samples: list[Sample], compiled: bool) -> Iterator[Setting]:
    """A run is one update of the discriminator on all its batches, and gives every loss so far."""
    model = copy.deepcopy(subject.model).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, weight_decay=0, fused=True)
    if compiled:
        torch.compiler.reset()
        for layer in model.base_model.encoder.layer:  # They share one graph.
            layer.compile(dynamic=True)

    losses: list[float] = []

    def step(attention: str, batches: list[Batch]) -> list[Any]:
        model.set_attn_implementation(attention)
        count = sum(len(batch.members) for batch in batches)
        total = 0.0
        for batch in batches:
            own = [samples[i] for i in batch.members]
            with torch.autocast("cpu", torch.bfloat16, enabled=subject.precision == "bf16"):
                hidden = model.base_model(input_ids=batch.ids, token_type_ids=batch.types).last_hidden_state
                pooled = [rows[one.window.read].mean(dim=0) for one, rows in zip(own, hidden, strict=True)]
                logits = model.discriminator_predictions(torch.stack(pooled)).float()
            targets = torch.tensor([one.target for one in own])
            loss = (
                torch.nn.functional.binary_cross_entropy_with_logits(logits, targets, reduction="sum") / count
            )
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(total)
        return losses

    # With dropout PyTorch has no fused attention on the CPU, so neither kind is sure to win.
    choices = [("sdpa", 1)] if compiled else [("sdpa", 5), ("sdpa", 1), ("eager", 1)]
    for i, (attention, size) in enumerate(choices):
        name = f"{torch.__version__}, {attention} attention, batches of {size}"
        yield Setting(name, size, partial(step, attention), needs_warming=i == 0)


PREDICTORS: dict[str, Callable[[Subject], Iterator[Setting]]] = {
    "PyTorch": partial(pytorch, compiled=False),
    "PyTorch compiled": partial(pytorch, compiled=True),
    "ONNX Runtime": onnx_runtime,
    "OpenVINO": open_vino,
    "CTranslate2": ctranslate2_encoder,
}
