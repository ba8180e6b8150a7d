"""Planted bugs and sound rewrites of three pretrained models, each labelled with the module at fault.

original, inputs = MODELS[entry.model]()
changed = entry.change(copy.deepcopy(original))
"""

from . import distilbert, distilgpt2, smollm2
from .entry import Entry
from .originals import MODELS

ENTRIES = [*distilgpt2.ENTRIES, *distilbert.ENTRIES, *smollm2.ENTRIES]

__all__ = ["ENTRIES", "MODELS", "Entry"]
