"""Plan, run, judge: one engine for curated mutants, generated mutants and whole classes.

Nothing here imports the code under test. What runs beside that code is in `child`.
"""
