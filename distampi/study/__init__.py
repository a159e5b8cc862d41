"""Studies: many runs over a grid of settings, their errors and rates, and a report on them."""
