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

__all__ = [
    "ENTRIES",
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
