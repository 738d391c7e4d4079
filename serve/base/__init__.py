"""Errors, logging, files, environment variables and concurrency: the lowest layer."""
