"""Version 1 of the rules by which files become training data, as slm 0.1.0 had them.

A stopped run must resume on the tokens, masks and split that it began with, so the faults of these rules are
kept on purpose. Only such a run comes here. Do not mend or extend this package.
"""
