"""Verification checks for exported graphs. None of them imports torch."""
