"""Work as it is handed in: notebooks, odd names and stray lines, repaired before it is checked.

`prepare` makes the repairs, in this order: `names`, `cells` (with `notebooks`), `repairs`, `splitting` and
`implementation`. After the run, `obstacles` says what still kept a part from being marked.
"""
