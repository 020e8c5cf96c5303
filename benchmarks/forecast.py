"""`forecast` against `footprint`, and its own cost on a large model.

    python benchmarks/forecast.py

Targets: within 2% on a transformer and 10% on a convolutional network. A Llama with 8 billion parameters
takes under 60 s and 1 GB. The hub's models are built from their configs, so no weights are downloaded.
"""

import resource
import time
from collections.abc import Callable
from functools import partial

import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoModelForMaskedLM,
)

from labkit import footprint, forecast, host
from labkit.units import format_bytes

HUB = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": AutoModelForCausalLM,
    "distilbert/distilgpt2": AutoModelForCausalLM,
    "google-bert/bert-base-uncased": AutoModelForMaskedLM,
    "google/vit-base-patch16-224": AutoModelForImageClassification,
    "microsoft/resnet-50": AutoModelForImageClassification,
}
LLAMA_8B = transformers.LlamaConfig(
    vocab_size=128_256,
    hidden_size=4096,
    intermediate_size=14_336,
    num_hidden_layers=32,
    num_key_value_heads=8,
)


def build(
    kind: type, config: transformers.PretrainedConfig, batch: int, length: int = 256
) -> Callable[[], None]:
    model = kind.from_config(config, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters())
    if kind is AutoModelForImageClassification:
        inputs, labels = torch.randn(batch, 3, 224, 224), torch.randint(10, (batch,))
    else:
        inputs = labels = torch.randint(1000, (batch, length))

    def step() -> None:
        optimizer.zero_grad()
        model(inputs, labels=labels).loss.backward()
        optimizer.step()

    return step


def main() -> None:
    print(host().summary)
    began = time.perf_counter()
    large = forecast(build, AutoModelForCausalLM, LLAMA_8B, 4, 2048)
    seconds, peak = time.perf_counter() - began, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"Llama 8B: {format_bytes(large.high_water_bytes)}, in {seconds:.0f} s and {peak / 1e9:.2f} GB")
    for name, kind in HUB.items():
        make = partial(build, kind, AutoConfig.from_pretrained(name), 2)
        foreseen, step = forecast(make).high_water_bytes, make()
        step()
        measured = footprint(step).high_water_bytes
        print(f"{name}: {format_bytes(measured)}, forecast {foreseen / measured - 1:+.2%}", flush=True)


if __name__ == "__main__":
    main()
