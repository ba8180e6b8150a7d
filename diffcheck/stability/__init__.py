"""Optimizers under abuse: extreme, ill-conditioned, noisy and sparse gradients."""
