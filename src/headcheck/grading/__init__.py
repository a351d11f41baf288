"""Grade a class, from its download to its gradebook files. docs/guides/grading.md maps the modules."""
