"""Errors, files, devices and the terminal. Nothing here knows about models."""
