"""Finds what would cost a model its accuracy, before the time is spent.

`preflight` stops a run whose data could only give AP 0. `check` is `pcdet check`: it makes a `survey` of each split,
and `findings` says what is wrong in it. `scan_profile` compares a new scan with the training data, and `doctor` checks
the machine.
"""
