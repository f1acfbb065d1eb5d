"""The two ways to compare, from saved runs and in alternation, and the rows that both give."""
