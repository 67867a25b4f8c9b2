"""Simulated cohorts with known random effects."""
