"""Numerical routines that know nothing of cohorts or models."""
