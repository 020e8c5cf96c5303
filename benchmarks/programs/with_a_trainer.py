"""A small BERT under transformers' Trainer, with checkpointing that it does not need."""

import time

import torch
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

ends = []


class Clock(TrainerCallback):
    def on_step_end(self, *args: object, **kwargs: object) -> None:
        ends.append(time.perf_counter())


torch.manual_seed(0)
config = BertConfig(hidden_size=128, num_hidden_layers=4, num_attention_heads=4, intermediate_size=512)
model = BertForSequenceClassification(config)
data = [{"input_ids": torch.randint(30_000, (32,)), "labels": i % 2} for i in range(1200)]
arguments = TrainingArguments(
    output_dir="out",
    num_train_epochs=1,
    per_device_train_batch_size=8,
    optim="adamw_torch",
    gradient_checkpointing=True,
    save_strategy="no",
    report_to=[],
)
trainer = Trainer(model=model, args=arguments, train_dataset=data, callbacks=[Clock()])
trainer.train()
print("seconds a step:", (ends[-1] - ends[9]) / (len(ends) - 10))
