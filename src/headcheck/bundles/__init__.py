"""Autograders for course platforms.

`build` assembles one for one of the `platforms`, from `shipping` and `scripts`. On the platform,
`autograde` grades a submission and `results` words the grade as that platform wants it.
"""
