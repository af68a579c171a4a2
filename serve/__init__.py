"""Plugins that make serving engines run converted models with the installed runtime."""
