"""Finds, checks and, if need be, rebuilds the shared libraries.

setup.py imports `target`, `stamp` and `builder` on their own, so those use nothing else of mindiesd.
"""
