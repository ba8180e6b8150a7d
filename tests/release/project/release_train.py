"""A user's training script. Its weight reaches 0 in the first step, unless the first argument starts it elsewhere."""

import sys

import torch


class Scale(torch.nn.Module):  # nothing is random, so that two runs compare
    def __init__(self, start):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.full([2], start))

    def forward(self, x):
        return self.weight * x


model = torch.nn.Sequential(Scale(float(sys.argv[1]) if sys.argv[1:] else 1.0))
optimizer = torch.optim.SGD(model.parameters(), lr=2.0)
for _ in range(2):
    optimizer.zero_grad()
    model(torch.ones(1)).sqrt().sum().backward()
    optimizer.step()
del model, optimizer  # or the log's last record would name a file outside the project
