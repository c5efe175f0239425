"""Small calls of every op, and the checks that they go through."""

from zoo.ops.checks.harness import Case


def all_cases() -> list[Case]:
    from zoo.ops.checks import images, pictures, sequences

    return [*images.CASES, *pictures.CASES, *sequences.CASES]
