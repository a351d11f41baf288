"""Write a class of distinct suites for `heads`: python bench/make_class.py DIR --students 30"""

import argparse
import random
import re
from pathlib import Path

# How often a student thinks of each test, against 1 for the rest.
POPULARITY = {
    "test_last_pool_reads_the_last_real_token": 6,
    "test_mean_pool_ignores_padding": 8,
    "test_padding_does_not_change_the_logits": 3,
    "test_reward_loss_is_the_softplus_of_the_margin": 5,
    "test_fit_is_logistic_regression_on_unit_rows": 3,
    "test_lora_trains_the_head": 3,
    "test_token_loss_skips_padding": 2,
    "test_probabilities_by_hand": 2,
    "test_a_zero_embedding_has_probabilities": 0.5,
    "test_a_saved_decoder_loads_again": 0.5,
}


def suite(number: int) -> str:
    """Student `number`'s file: 13 tests on average, in an order, at sizes and with data of its own."""
    rng = random.Random(number)
    blocks = Path(__file__).with_name("class_suite.py").read_text().rstrip().split("\n\n\n")
    tests = {found[1]: block for block in blocks if (found := re.search(r"^def (test_\w+)", block, re.M))}
    names = sorted(tests, key=lambda name: rng.expovariate(POPULARITY.get(name, 1)))[: rng.randint(9, 17)]
    text = "\n\n\n".join([b for b in blocks if b not in tests.values()] + [tests[name] for name in names])
    sizes = {"SEED": number, "WIDTH": rng.choice([8, 12, 16]), "LENGTH": rng.randint(4, 8)}
    for name, value in (sizes | {"EXAMPLES": rng.choice([15, 25, 35])}).items():
        text = re.sub(rf"^{name} = \d+$", f"{name} = {value}", text, flags=re.M)
    return text + "\n"


def make_class(folder: Path, students: int) -> list[Path]:
    paths = [folder / f"student-{number:03}" / "test_heads.py" for number in range(1, students + 1)]
    for number, path in enumerate(paths, 1):
        path.parent.mkdir(parents=True)
        path.write_text(suite(number))
    return paths


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--students", type=int, default=30)
    arguments = parser.parse_args()
    make_class(arguments.folder, arguments.students)
