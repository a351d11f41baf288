"""Write a pytest test for each surviving mutant, with no language model.

`run` is the judge's side: it records, searches, proves and saves. The rest runs beside the user's code.

| Step | Modules |
|---|---|
| Keep the calls that the tests make, as source | `capture`, `encoding`, `values` |
| Choose among them, and learn what each parameter takes | `recorded`, `ranges` |
| Find an input on which the mutant differs | `search`, `switching`, `trial`, `variations`, `shrinking` |
| Say the difference as a test | `invariances`, `assertions`, `drafts` |
| Keep secrets out of it | `secrets`, `decoys` |
"""
