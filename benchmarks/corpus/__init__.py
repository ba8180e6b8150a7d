"""Faulty kernels with their repaired twins, and sound kernels that are built unlike the references."""

from . import (
    faults_excusable,
    faults_formula,
    faults_heads,
    faults_layers,
    faults_memory,
    faults_numerics,
    faults_shape,
    half_blind_faults,
    half_blind_sound,
    half_faults,
    half_sound,
    imprecise,
    reach_calls,
    reach_properties,
    reach_sizes,
    sound,
)
from .kit import ENTRIES, Entry

# Out of reach on purpose: a cache that trusts a tensor's version follows torch's own rule.
MISSED = {"decay_table_trusts_the_version_counter"}

__all__ = [
    "ENTRIES",
    "MISSED",
    "Entry",
    "faults_excusable",
    "faults_formula",
    "faults_heads",
    "faults_layers",
    "faults_memory",
    "faults_numerics",
    "faults_shape",
    "half_blind_faults",
    "half_blind_sound",
    "half_faults",
    "half_sound",
    "imprecise",
    "reach_calls",
    "reach_properties",
    "reach_sizes",
    "sound",
]
