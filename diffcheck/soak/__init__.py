"""Trains a small model on every backend, and checks each step."""
