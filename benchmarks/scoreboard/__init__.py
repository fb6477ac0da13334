"""The time to a frozen target on each workload, for coarsefine and for tuned baselines."""
