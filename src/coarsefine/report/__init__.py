"""Progress, plots and pages, made from events alone."""
