"""DistilGPT-2 writes text, with its cache switched off."""

import time

import torch
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
prompt = torch.arange(1000, 1032)[None]

for turn in range(4):
    if turn == 1:
        began = time.perf_counter()
    tokens = model.generate(prompt + turn, min_new_tokens=24, max_new_tokens=24, use_cache=False)
print("seconds a step:", (time.perf_counter() - began) / (3 * 24))
