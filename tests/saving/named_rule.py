"""`FOUR_USES` with functions that a pickle can name. The fixtures' pickles name this module."""

from tests.support.kinds import FOUR_USES


def init(priority):
    return FOUR_USES.init(priority)


def update(state, priority, count):
    return FOUR_USES.update(state, priority, count)


def mass(state, params):
    return FOUR_USES.mass(state, params)


NAMED = FOUR_USES.replace(init=init, update=update, mass=mass)
