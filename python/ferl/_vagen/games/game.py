"""What the games share: their config, the search for a start, a turn, and the observations."""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..formats import FORMATS, parse
from .drawing import Tile, draw

Cell = tuple[int, int]
"""A row and a column, or a step in them."""

MOVES = {"Up": (-1, 0), "Down": (1, 0), "Left": (0, -1), "Right": (0, 1)}
MAX_SIDE = 32
_STATES_OF_A_BOARD = 20_000
_STATES_OF_A_RESET = 300_000

_SECTIONS = {
    "observation": ("what is where", "The target is below me, one column to the right."),
    "think": ("your reasoning", "The way down is free, and then I turn."),
    "reasoning": ("your reasoning", "The way down is free, and then I turn."),
    "prediction": ("what will be where after your moves", "I will be nearer to the target."),
}


class State(NamedTuple):
    player: Cell
    boxes: frozenset[Cell] = frozenset()


def moved(cell: Cell, step: Cell, times: int = 1) -> Cell:
    return cell[0] + times * step[0], cell[1] + times * step[1]


def require(holds: bool, name: str, expected: str) -> None:
    if not holds:
        raise ValueError(f"`{name}` in the environment's config must be {expected}")


def is_within(value: object, least: float, most: float, kind: Any = int) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool) and least <= value <= most


def is_pair_within(value: object, least: float, most: float) -> bool:
    is_pair = isinstance(value, list | tuple) and len(value) == 2
    return is_pair and all(is_within(item, least, most) for item in value)  # type: ignore[attr-defined]


@dataclass
class GameConfig:
    """The names and defaults are VAGEN Lite's. docs/vagen.md describes each field."""

    render_mode: str = "text"
    prompt_format: str = "free_think"
    use_example_in_sys_prompt: bool = True
    max_actions_per_step: int = 3
    action_sep: str = ","
    format_reward: float = 0.0
    success_reward: float = 1.0
    move_reward: float = 0.0
    max_steps: int | None = None
    min_solution_steps: Sequence[int] | None = None
    min_actions_to_succeed: int | None = None
    min_solution_bfs_max_depth: int = 200
    reset_seed_max_tries: int = 10_000
    use_state_reward: bool = False

    def __post_init__(self) -> None:
        require(self.render_mode in ("text", "vision"), "render_mode", "text or vision")
        require(self.prompt_format in FORMATS, "prompt_format", f"one of {', '.join(FORMATS)}")
        require(isinstance(self.action_sep, str) and self.action_sep != "", "action_sep", "text")
        for name, value in vars(self).items():
            if name.endswith("_reward") and name != "use_state_reward":
                require(is_within(value, -1e9, 1e9, int | float), name, "a number")
            elif "max_" in name or name == "min_actions_to_succeed":
                is_unset = value is None and name in ("max_steps", "min_actions_to_succeed")
                require(is_unset or is_within(value, 1, math.inf), name, "a positive integer")
        steps = self.min_solution_steps
        is_range = steps is None or (is_pair_within(steps, 0, math.inf) and steps[0] <= steps[1])
        require(is_range, "min_solution_steps", "[fewest, most]")

    @property
    def solution_lengths(self) -> range:
        """The numbers of moves that the shortest solution may have."""
        fewest, most = self.min_solution_steps or (1, self.min_actions_to_succeed or math.inf)
        return range(max(fewest, 1), int(min(most, self.min_solution_bfs_max_depth)) + 1)


class Game(ABC):
    """An environment with VAGEN's methods. All that is random follows from the seed."""

    RULES: str
    TILES: dict[str, Tile]
    """By the symbol that stands for each in a board as text."""

    def __init__(self, config: GameConfig) -> None:
        self.config = config
        self.random = random.Random()
        self.size = (0, 0)
        self.state = State((0, 0))
        self._moves = 0

    @abstractmethod
    def lay_out(self) -> list[State]:
        """Makes a new random board, and returns the states in which it is solved."""

    @abstractmethod
    def earlier(self, state: State) -> Iterator[State]:
        """The states from which one move leads to `state`."""

    @abstractmethod
    def move(self, step: Cell) -> float:
        """Changes the state, and returns any reward that is particular to the game."""

    @abstractmethod
    def symbol(self, cell: Cell) -> str: ...

    @abstractmethod
    def is_won(self) -> bool: ...

    def is_lost(self) -> bool:
        return False

    def best_starts(self, states: list[State]) -> list[State]:
        return states

    def start(self) -> State:
        """Searches backwards from the solution, so that every start can be solved."""
        lengths, searched = self.config.solution_lengths, 0
        for _ in range(self.config.reset_seed_max_tries):
            states = self.lay_out()
            distances = dict.fromkeys(states, 0)
            for state in states:  # Breadth first: the list grows as it is read.
                if distances[state] + 1 >= lengths.stop or len(states) > _STATES_OF_A_BOARD:
                    break
                for before in self.earlier(state):
                    if before not in distances:
                        distances[before] = distances[state] + 1
                        states.append(before)
            if starts := self.best_starts([it for it in states if distances[it] in lengths]):
                return self.random.choice(starts)
            if (searched := searched + len(states) + math.prod(self.size)) > _STATES_OF_A_RESET:
                break
        raise ValueError(
            f"no board was found whose shortest solution has {lengths.start} to "
            f"{lengths.stop - 1} moves; change `min_solution_steps`, or the size of the board"
        )

    def system_prompt(self) -> str:
        config = self.config
        is_text = config.render_mode == "text"
        legend = [
            f"{symbol if is_text else tile.look} is {tile.meaning}"
            for symbol, tile in self.TILES.items()
        ]
        form = example = FORMATS[config.prompt_format]
        moves = config.action_sep.join(["Down", "Right"][: config.max_actions_per_step])
        for tag, (meaning, sample) in (_SECTIONS | {"answer": ("your moves", moves)}).items():
            form = form.replace(f"<{tag}>...", f"<{tag}>{meaning}")
            example = example.replace(f"<{tag}>...", f"<{tag}>{sample}")
        lines = [
            self.RULES,
            f"On the board, {'; '.join(legend)}.",
            f"The moves are {', '.join(MOVES)}. In a turn you may make at most "
            f"{config.max_actions_per_step}, separated by `{config.action_sep}`.",
            f"Reply in this form: {form}",
            *([f"For example: {example}"] if config.use_example_in_sys_prompt else []),
        ]
        return "\n".join(lines)

    def reset(self, seed: int | None = None) -> tuple[dict[str, Any], dict[str, Any]]:
        self.random.seed(seed)
        self.state, self._moves = self.start(), 0
        return self._observation("The board:"), {}

    def step(self, response: str) -> tuple[dict[str, Any], float, bool, dict[str, Any]]:
        """Makes the turn's moves, up to the first word that is no move."""
        config, before = self.config, self.state
        turn = parse(
            config.prompt_format, response, None, config.action_sep, config.max_actions_per_step
        )
        names = [action.capitalize() for action in turn["actions"]]
        is_valid = turn["format_correct"] and bool(names) and all(name in MOVES for name in names)
        reward, made = config.format_reward if is_valid else 0.0, []
        for name in names:
            if name not in MOVES or self._is_over():
                break
            reward += config.move_reward + self.move(MOVES[name])
            reward += config.success_reward if self.is_won() else 0.0
            self._moves += 1
            made.append(name)
        metrics = {
            "turn_metrics": {
                "action_is_valid": is_valid,
                "action_is_effective": self.state != before,
            },
            "traj_metrics": {"success": self.is_won()},
        }
        observation = self._observation(f"Moves made: {', '.join(made) or 'none'}. The board:")
        info = turn | {"metrics": metrics, "success": self.is_won()}
        return observation, reward, self._is_over(), info

    def board(self) -> list[list[str]]:
        rows, columns = map(range, self.size)
        return [[self.symbol((row, column)) for column in columns] for row in rows]

    def _is_over(self) -> bool:
        return self.is_won() or self.is_lost() or self._moves == self.config.max_steps

    def _observation(self, caption: str) -> dict[str, Any]:
        if self.config.render_mode == "text":
            return {"obs_str": "\n".join([caption, *map(" ".join, self.board())])}
        picture = draw([[self.TILES[symbol] for symbol in row] for row in self.board()])
        return {"obs_str": f"{caption}\n<image>", "multi_modal_input": {"<image>": [picture]}}
