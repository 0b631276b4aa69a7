"""Cases that are more of the same, and run only with --thorough."""

import pytest


def if_thorough(*cases):
    return [pytest.param(case, marks=pytest.mark.thorough) for case in cases]


def first_of(count, *, always=1):
    return [*range(always), *if_thorough(*range(always, count))]
