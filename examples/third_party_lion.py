"""Checks Lion from the pytorch-optimizer package. It negates gradients in place to maximise, which torch's never do.

Run: pip install pytorch-optimizer && python examples/third_party_lion.py
"""

from pytorch_optimizer import Lion

import diffcheck

print(diffcheck.check_optimizer(Lion, like="lion").findings[0])
print(diffcheck.check_optimizer(Lion, like="lion", limits=diffcheck.Limits(in_place="gradients")))
