"""The page and the chart, from saved results. Only `chart` needs more than the library does."""
