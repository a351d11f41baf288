"""From a class's download to its gradebook files. docs/grading.md maps the modules."""
