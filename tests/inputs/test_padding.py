"""Variable-length items."""

from typing import Any, NamedTuple

import jax
import numpy as np
import pytest

import jaxreplay as jr


class State(NamedTuple):
    text: Any
    candidates: Any


class Move(NamedTuple):
    state: State
    action: Any
    reward: Any
    next_state: State


STATE = State(np.zeros(5, np.int16), np.zeros((3, 2), np.int32))
EXAMPLE = Move(STATE, np.zeros(2, np.int32), 0.0, STATE)
MOVES = [
    Move(State([1, 2, 3], [[4], [5, 6]]), [5, 6], 1.5, State([], [])),
    Move(State([9] * 5, [[1, 0], [], [3]]), [3], -1, State([7], [np.array([8, 8])])),
]


def unpadded(item, lengths):
    def state(s, n):
        rows, widths = n.candidates
        return State(
            s.text[: n.text].tolist(), [s.candidates[i, : widths[i]].tolist() for i in range(rows)]
        )

    action = item.action[: lengths.action].tolist()
    before, after = state(item.state, lengths.state), state(item.next_state, lengths.next_state)
    return Move(before, action, item.reward, after)


def test_a_nested_transition_comes_back_intact():
    buffer = jr.item_buffer(jr.pad(EXAMPLE, MOVES[0]), 8)
    buffer = buffer.add(jr.pad(EXAMPLE, MOVES, fill=-1)).add(jr.pad(EXAMPLE, MOVES[0]))
    data = jax.device_get(buffer.peek(3).data)
    back = [unpadded(*jax.tree.map(lambda x, i=i: x[i], data)) for i in range(3)]
    assert back == [MOVES[0], MOVES[1]._replace(next_state=State([7], [[8, 8]])), MOVES[0]]
    assert data[0].state.text[0].tolist() == [1, 2, 3, -1, -1]


def test_a_bare_array_and_an_empty_list():
    assert jr.pad(np.zeros(3, int), [1])[0].tolist() == [1, 0, 0]
    assert jr.pad(np.zeros(3, int), [[1], [2, 3]])[1].tolist() == [1, 2]
    assert jr.pad(EXAMPLE, [])[0].state.candidates.shape == (0, 3, 2)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (State([1] * 6, []), r"items\[1\].state.text has length 6, but the template allows 5"),
        (State([], [[1], [1, 2, 3]]), r"state.candidates\[1\] has length 3"),
        (State("go north", []), "state.text holds strings.*Tokenize"),
        (State([], ["take", "drop"]), "state.candidates.* holds strings.*Tokenize"),
        (State([0.5], []), "state.text.*truncate"),
        (State([70_000], []), "state.text.*fit int16"),
        (State(3, []), "state.text: expected 1 axes"),
    ],
)
def test_errors_name_the_field(state, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jr.pad(EXAMPLE, [MOVES[0], MOVES[0]._replace(state=state)])
