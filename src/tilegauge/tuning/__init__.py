"""The tuner: its search, its budget, and the database of its trials."""
