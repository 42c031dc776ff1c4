"""Times compiling legere, and compares a consumer's speed under default CMake settings with the program's.

Run it under `./run exec`. It uses no compiler cache.
"""

import argparse
import gzip
import json
import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

from contest import by_turns, timed

ROOT = Path(__file__).resolve().parent.parent
MODEL = "distilbert/distilbert-base-cased-distilled-squad"
CONSUMER = f"""
cmake_minimum_required(VERSION 4.4)
project(consumer LANGUAGES CXX)
add_subdirectory("{ROOT}" legere)
foreach(library legere precompiled)
  add_executable(with_${{library}} "{ROOT}/benchmarks/one_pipeline.cpp")
  target_link_libraries(with_${{library}} PRIVATE legere::${{library}})
endforeach()
"""


def run(*command: object) -> tuple[float, str]:
    words = [str(word) for word in command]
    return timed(lambda: subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout)


def time_compiling(work: Path) -> None:
    (work / "CMakeLists.txt").write_text(CONSUMER)
    run("cmake", "-S", work, "-B", work / "consumer")
    for label, target in [
        ("One pipeline, headers only", "with_legere"),
        ("legere::precompiled, once", "legere_precompiled"),
        ("One pipeline on legere::precompiled", "with_precompiled"),
    ]:
        seconds, _ = run("cmake", "--build", work / "consumer", "--parallel", 2, "--target", target)
        print(f"| {label} | {seconds:.0f} s |", flush=True)
    seconds, _ = run("env", f"LEGERE_BUILD_DIR={work / 'build'}", ROOT / "run", "build")
    print(f"| A clean ./run build | {seconds:.0f} s |", flush=True)


def compare_speed(work: Path, data: Path) -> None:
    squad = json.loads(gzip.decompress((data / "squad/dev-v1.1.json.gz").read_bytes()))
    paragraphs = [article["paragraphs"][0] for article in squad["data"]]
    questions = work / "questions.json"
    questions.write_text(json.dumps([each | {"qas": each["qas"][:1]} for each in paragraphs]))
    program = [work / "build/legere", "predict", "--device", "cpu", "--model", MODEL, "--data", questions]
    run(*program)  # Downloads the model.
    consumer = partial(run, work / "consumer/with_legere", MODEL, questions)
    (ours, lines), (theirs, scores) = by_turns(
        {"program": partial(run, *program), "consumer": consumer}, 3
    ).values()
    for line, score in zip(lines.splitlines(), scores.split(), strict=True):
        assert abs(json.loads(line)["score"] - float(score)) < 0.1, "the consumer gives other answers"
    print(f"| The consumer's speed, of the program's | {100 * ours / theirs:.0f} % |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of public data sets")
    data = parser.parse_args().data
    os.environ["CCACHE_DISABLE"] = "1"
    with tempfile.TemporaryDirectory() as work:
        time_compiling(Path(work))
        compare_speed(Path(work), data)


if __name__ == "__main__":
    main()
