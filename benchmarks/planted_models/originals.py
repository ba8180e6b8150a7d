"""The unchanged models and their inputs."""

import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

STORY = (
    "The ferry left the harbour an hour late because the fog would not lift. Most of the passengers stayed below, "
    "drinking tea and reading yesterday's papers, but an old woman in a green coat stood at the rail the whole way. "
    "She had made the crossing every spring for forty years, she said, and had never once seen the island before "
    "she could smell it."
)
SHORT_LINE = "The baker opened her shop early, and the street smelled of warm bread until noon."


def load(auto_class, name):
    model = auto_class.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    return model.eval(), AutoTokenizer.from_pretrained(name)


def decoder(name):
    model, tokenizer = load(AutoModelForCausalLM, name)
    return model, {"input_ids": tokenizer(STORY, return_tensors="pt")["input_ids"][:, :64]}


def distilgpt2():
    return decoder("distilbert/distilgpt2")


def smollm2():
    return decoder("HuggingFaceTB/SmolLM2-135M")


def distilbert():
    model, tokenizer = load(AutoModelForMaskedLM, "distilbert/distilbert-base-uncased")
    # The second row is padded, so that mistakes in the padding mask show.
    batch = tokenizer([STORY, SHORT_LINE], max_length=32, truncation=True, padding="max_length", return_tensors="pt")
    return model, {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"]}


MODELS = {"distilgpt2": distilgpt2, "distilbert": distilbert, "smollm2": smollm2}
