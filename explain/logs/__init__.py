"""`safegrad explain`: from the text of a log to a rule, the likely lines and a command. Nothing is run."""
