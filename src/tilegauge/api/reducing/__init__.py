"""The parts of `reduce`: its candidates, their trials, the steps that make them smaller, and the folder."""
