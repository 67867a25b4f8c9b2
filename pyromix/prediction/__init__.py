"""Forecasts, population curves, simulation, contrasts, staging and threshold crossing."""
