"""The definitions that all else is written in. Read them in this order: slot, case, verdict, protocols, backend.

The one that is missing is `Format`, in `strategies/formats.py`: the strategies import nothing else of ours.
"""
