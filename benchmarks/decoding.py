"""Lesson 17's decoder against transformers' `generate`, the floor, and llama.cpp.

    python benchmarks/decoding.py [--gguf FILE …]

Targets: in float32 2.5× with the same tokens, and 60% of the floor. With int8 weights 4×. At batch 16, 4× the
tokens a second of batch 1. Each `--gguf` file of the same model is timed with `llama-bench`, which must be on
the PATH.
"""

import argparse
import json
import subprocess
import time
from types import SimpleNamespace

import torch
from lesson_code import lesson_code
from transformers import AutoModelForCausalLM

from labkit import compare, host
from labkit.course import Interval
from labkit.timing.statistics import paired_speedup
from labkit.workloads.smollm import NAME

TOKENS = 32


def against_transformers(lesson: SimpleNamespace) -> None:
    theirs = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    prompt, flat = lesson.question, torch.cat([matrix.flatten() for matrix in lesson.weights.matrices])
    options = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "do_sample": False}
    variants = {
        "transformers": lambda: theirs.generate(prompt, **options)[:, -TOKENS:],
        "F.linear": lambda: lesson.generate(prompt, TOKENS),
        "float32": lambda: lesson.generate(prompt, TOKENS, **lesson.ours),
        "int8": lambda: lesson.generate(prompt, TOKENS, **lesson.int8),
        "floor": lambda: [flat.sum() for _ in range(TOKENS)],
    }
    title = f"{TOKENS} tokens after a prompt of {prompt.shape[1]}, prefill included"
    race = compare(variants, lossy=["int8"], floors=["floor"], budget_s=90, title=title, progress=False)
    print(f"{race}\nfloat32 against the floor: {race.speedup('float32', over='floor')}")
    (exact, exact_loss), (rounded, loss) = lesson.read_story(), lesson.read_story(**lesson.int8)
    agree = f"{(exact == rounded).float().mean():.1%} of {len(exact)} next tokens agree"
    print(f"int8: {agree}. The loss goes from {exact_loss:.3f} to {loss:.3f}", flush=True)


def batching(lesson: SimpleNamespace) -> None:
    steps = {f"batch {n}": lesson.a_step(batch=n, **lesson.ours) for n in (1, 16)}
    gain = Interval.of(compare(steps, check=False, budget_s=5, progress=False).speedup("batch 16")) * 16
    print(
        f"Tokens a second at batch 16: {gain.estimate:.2f}× ({gain.low:.2f} to {gain.high:.2f})", flush=True
    )


def against_llama_cpp(lesson: SimpleNamespace, files: list[str]) -> None:
    """In turns, each writes its tokens from an empty cache."""
    ours = {"float32": lesson.ours, "int8": lesson.int8}
    seconds: dict[str, list[float]] = {name: [] for name in [*ours, *files]}
    for _ in range(7):
        for name, options in ours.items():
            began = time.perf_counter()
            lesson.generate(lesson.question[:, :1], TOKENS, **options)
            seconds[name].append(time.perf_counter() - began)
        for file in files:
            sizes = ["-p", "0", "-n", str(TOKENS), "-r", "1", "-t", str(torch.get_num_threads())]
            done = subprocess.run(
                ["llama-bench", "-m", file, *sizes, "-o", "json"], check=True, capture_output=True
            )
            seconds[file].append(json.loads(done.stdout)[0]["avg_ns"] / 1e9)
    for name in ours:
        for file in files:
            print(f"{name} against llama.cpp with {file}: {paired_speedup(seconds[file], seconds[name])}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gguf", nargs="*", default=[], metavar="FILE")
    files = parser.parse_args().gguf
    lesson = lesson_code("17", "generate", "question", "ours", "int8", "read_story", "a_step")
    if lesson.smol.why_random:
        raise SystemExit(f"The model could not be downloaded. {lesson.smol.why_random}")
    print(host().summary)
    against_transformers(lesson)
    batching(lesson)
    if files:
        against_llama_cpp(lesson, files)


if __name__ == "__main__":
    main()
