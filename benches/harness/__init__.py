"""The modules behind run.py.

`workloads` lists the cases, `engines` runs one query, `runner` and `cluster` measure a case on every engine,
and `tables` and `charts` format the results.
"""
