"""Amounts, moments and windows: pure functions of a given "now"."""
