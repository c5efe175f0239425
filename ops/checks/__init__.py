"""Small calls of every op, and the checks that they go through."""

from zoo.ops.checks.harness import Case


def all_cases(large: bool = False) -> list[Case]:
    """The `large` ones are for a GPU, in 16 bits."""
    from zoo.ops.checks import (
        convolutions,
        images,
        inference,
        joining,
        mobile,
        norms,
        pictures,
        sequences,
        wide_filters,
        wide_layers,
    )

    modules = (images, convolutions, mobile, norms, wide_filters, joining, pictures, sequences)
    small = [case for module in (*modules, inference, wide_layers) for case in module.CASES]
    return [*small, *convolutions.LARGE_CASES] if large else small
