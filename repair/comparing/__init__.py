"""`safegrad compare`: runs two configurations, and reports how they compare."""
