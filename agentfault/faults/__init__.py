"""Faults as values, how they are drawn, and how they are put in force."""
