"""A correct scorer in plain Python. The tests plant faults in copies of it."""

import json
import math
import sys
from pathlib import Path

head = json.loads(Path(sys.argv[1]).read_text())
for line in sys.stdin:
    e = json.loads(line)
    length = math.hypot(*e) or 1.0
    u = [x / length for x in e]
    z = [sum(map(float.__mul__, u, row)) + b for row, b in zip(head["W"], head["b"], strict=True)]
    odds = [math.exp(x - max(z)) for x in z]
    p = [x / sum(odds) for x in odds]
    print(json.dumps({"probs": p, "flagged": p[-1] >= head["threshold"]}))
