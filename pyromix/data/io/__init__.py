"""File formats: tables as DataFrames of cells, and images as arrays. Nothing here depends on `Cohort`."""
