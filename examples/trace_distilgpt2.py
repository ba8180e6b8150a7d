"""Fine-tunes distilgpt2 under the tracer: healthy, then with a fault planted in one layer's forward and backward.

Needs torch and transformers (pip install ".[torch,models]"), and downloads the model once.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import diffcheck

MODEL, LAYER = "distilbert/distilgpt2", "transformer.h.3.mlp"
TEXTS = ["The loss was fine until step four thousand, and then it was not.", "Nobody had changed a thing."]


def forward_fault(module, inputs, output):
    return output / output.relu()


def backward_fault(module, inputs, output):
    return output + (output * (output > 0)).sqrt()  # finite, but its slope at 0 is not


def train(model, batch, steps=3):
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return loss.item()


def main():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    model = AutoModelForCausalLM.from_pretrained(MODEL).train()

    with diffcheck.trace() as block:
        loss = train(model, batch)
    print(f"Healthy: loss {loss:.3f}, after {block.counts.total()} ops and no alarm.")

    for role, fault in (("forward", forward_fault), ("backward", backward_fault)):
        try:
            with model.get_submodule(LAYER).register_forward_hook(fault), diffcheck.trace():
                train(model, batch)
        except diffcheck.NonFiniteError as error:
            print(f"\nWith a {role} fault: {error}")
            if (error.origin.role, error.origin.module) == (role, LAYER):
                continue
        sys.exit(f"The {role} fault in {LAYER} was not located.")


if __name__ == "__main__":
    main()
