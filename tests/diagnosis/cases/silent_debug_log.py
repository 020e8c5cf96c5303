"""A policy-gradient bandit with a debug message that the log level hides."""

import logging

import torch
from torch import nn

torch.manual_seed(7)
log = logging.getLogger("bandit")
log.setLevel(logging.WARNING)
policy = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 12))
opt = torch.optim.SGD(policy.parameters(), lr=0.05)
payoff = torch.randn(16, 12)
for step in range(140):
    context = torch.randn(60, 16)
    probs = policy(context).softmax(1)
    action = torch.multinomial(probs, 1)
    reward = (context @ payoff).gather(1, action)
    log.debug(f"step {step}: probabilities {probs}")  # slow: log.debug("step %d: probabilities %s", step, probs)
    loss = -(probs.gather(1, action).log() * (reward - reward.mean())).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
print(reward.mean().item())
