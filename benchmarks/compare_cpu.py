"""Times legere and its peers by turns on the CPU, on the same checkpoints and texts, and prints the ratios.

Outputs are checked in the same run. The tables go to standard output as Markdown, and the chart to a file.
docs/performance.md has the method.
"""

import argparse
import ctypes
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from contest import timed
from jobs import BYTES, TOKENIZERS, Jobs, has_native_bf16
from report import HEADER, Row, summary, write_chart
from workloads import SIZES, Sample, read_workload, samples_of

__all__ = ["Sample", "read_workload", "samples_of", "timed"]  # For the comparison on a GPU.

JOBS = ["predict", "train", "start", "tokenize", "memory"]
PEERS = ["pytorch", "pytorch-compiled", "onnx-runtime", "openvino", "ctranslate2"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="the folder of public data sets")
    add("--build", type=Path, default=Path("build"), help="with legere and throughput built")
    add(
        "--work",
        type=Path,
        default=Path("build/comparison"),
        help="keeps checkpoints, exports and compiled graphs",
    )
    add("--chart", type=Path, help="default: ratios.svg in the work folder")
    add("--jobs", nargs="+", choices=JOBS, default=JOBS)
    add("--sizes", nargs="+", choices=SIZES, default=["base", "small"], help="of the seeded ELECTRA")
    add("--precisions", nargs="+", choices=BYTES, default=list(BYTES))
    add("--peers", nargs="*", choices=PEERS, default=PEERS, help="in prediction and training")
    add("--model", help="a checkpoint in place of the seeded ones")
    add("--task", choices=["cloze", "span"], default="cloze", help="of prediction")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("--turns", type=int, default=5)
    add("--questions", type=int, help="default: a few seconds' worth on two cores")
    add("--words", type=int, help="cuts each passage to this many")
    add("--paragraphs", type=int, default=30, help="of the long input for peak memory")
    add("--cpu-clock", action="store_true", help="counts processor time, for a busy machine and one thread")
    return parser.parse_args()


def rows_of(arguments: argparse.Namespace) -> Iterator[Row]:
    jobs = Jobs(arguments)
    sizes = [arguments.model] if arguments.model else arguments.sizes
    by_precision = {
        "predict": ("Prediction", jobs.predict),
        "train": ("Training", jobs.train),
        "memory": ("Peak memory", jobs.memory),
    }
    for job in arguments.jobs:
        if job == "tokenize":
            yield from map(jobs.tokenize, TOKENIZERS)
        elif job == "start":
            yield from map(jobs.start, sizes)
        else:
            title, run = by_precision[job]
            for precision in arguments.precisions:
                if precision == "bf16" and not has_native_bf16():
                    yield Row(f"{title}, bf16", "", not_run={"all": "this processor has no bf16 products"})
                else:
                    yield from (run(size, precision) for size in sizes)


def keep_freed_memory() -> None:
    """For the peers in this process. Left to itself, glibc gives PyTorch fresh pages for large tensors."""
    trim_threshold, most_mappings = -1, -4  # From <malloc.h>.
    libc = ctypes.CDLL(None)
    libc.mallopt(most_mappings, 0)
    libc.mallopt(trim_threshold, -1)


def main() -> int:
    arguments = parse_arguments()
    keep_freed_memory()
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # Where set, they pin OpenBLAS to old kernels.
        os.environ.pop(name, None)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str((arguments.work / "inductor").absolute())
    os.environ["OMP_NUM_THREADS"] = os.environ["RAYON_NUM_THREADS"] = str(arguments.threads)
    torch.set_num_threads(arguments.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")

    # Some peers print as they convert, and only the tables belong on standard output.
    with os.fdopen(os.dup(1), "w", buffering=1) as tables:
        os.dup2(2, 1)
        print(HEADER, file=tables)
        rows = []
        for row in rows_of(arguments):
            print(row.markdown(), file=tables)
            rows.append(row)
        print("\n" + summary(rows), file=tables)
    write_chart(rows, arguments.chart or arguments.work / "ratios.svg")
    return 0 if all(row.entries[0].passed for row in rows if row.entries) else 1


if __name__ == "__main__":
    sys.exit(main())
