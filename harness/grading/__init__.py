"""From a class's download to its gradebook files. docs/guides/grading.md maps the modules."""
