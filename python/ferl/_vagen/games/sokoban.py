"""Sokoban: push every box onto a target."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from .drawing import PLAYER, Shape, Tile
from .game import (
    MAX_SIDE,
    MOVES,
    Cell,
    Game,
    GameConfig,
    State,
    is_pair_within,
    is_within,
    moved,
    require,
)

_WALL_SHARE = 0.2
_FLOOR = Shape("rectangle", "#fafaf9")
_TARGET = Shape("rectangle", "#dc2626")
_BOX = Shape("rectangle", "#facc15", 5)


@dataclass
class Config(GameConfig):
    prompt_format: str = "wm"
    format_reward: float = 0.1
    max_steps: int | None = 100
    dim_room: Sequence[int] = (6, 6)
    num_boxes: int = 1
    box_reward: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        sides = f"[rows, columns], each from 5 to {MAX_SIDE}"
        require(is_pair_within(self.dim_room, 5, MAX_SIDE), "dim_room", sides)
        most = (self.dim_room[0] - 2) * (self.dim_room[1] - 2) // 4
        require(is_within(self.num_boxes, 1, most), "num_boxes", f"from 1 to {most} in this room")


@dataclass
class ClassicConfig(Config):
    render_mode: str = "vision"
    prompt_format: str = "free_think"
    format_reward: float = 0.5
    success_reward: float = 10.0
    move_reward: float = -0.1
    box_reward: float = 1.0
    min_actions_to_succeed: int | None = 5


class Sokoban(Game):
    RULES = (
        "You are in a warehouse. Get every box onto a target. You push a box by walking into it, "
        "if the square behind it is free. You cannot pull."
    )
    TILES = {  # noqa: RUF012
        "P": Tile("you", "the blue disc", [_FLOOR, PLAYER]),
        "X": Tile("a box", "a yellow square", [_FLOOR, _BOX]),
        "O": Tile("a target", "a red square", [_TARGET]),
        "#": Tile("a wall", "a dark square", [Shape("rectangle", "#292524")]),
        "_": Tile("floor", "a white square", [_FLOOR]),
        "*": Tile("a box on a target", "yellow on red", [_TARGET, _BOX]),
        "S": Tile("you on a target", "blue on red", [_TARGET, PLAYER]),
    }
    config: Config
    floor: set[Cell]
    targets: frozenset[Cell]

    def lay_out(self) -> list[State]:
        rows, columns = self.size = self.config.dim_room[0], self.config.dim_room[1]
        inside = [*product(range(1, rows - 1), range(1, columns - 1))]
        cells = self.random.sample(inside, len(inside) - int(_WALL_SHARE * len(inside)))
        self.floor, self.targets = set(cells), frozenset(cells[: self.config.num_boxes])
        return [State(cell, self.targets) for cell in cells[self.config.num_boxes :]]

    def earlier(self, state: State) -> Iterator[State]:
        player, boxes = state
        for step in MOVES.values():
            behind, ahead = moved(player, step, -1), moved(player, step)
            if behind in self.floor and behind not in boxes:
                yield State(behind, boxes)
                if ahead in boxes:
                    yield State(behind, boxes - {ahead} | {player})

    def best_starts(self, states: list[State]) -> list[State]:
        """Those with the fewest boxes in place."""
        fewest = min(map(self._placed, states), default=0)
        return [state for state in states if self._placed(state) == fewest]

    def move(self, step: Cell) -> float:
        before = player, boxes = self.state
        ahead, beyond = moved(player, step), moved(player, step, 2)
        if ahead in self.floor and ahead not in boxes:
            self.state = State(ahead, boxes)
        elif ahead in boxes and beyond in self.floor and beyond not in boxes:
            self.state = State(ahead, boxes - {ahead} | {beyond})
        return self.config.box_reward * (self._placed(self.state) - self._placed(before))

    def symbol(self, cell: Cell) -> str:
        if cell not in self.floor:
            return "#"
        player, boxes = self.state
        off_and_on_target = "PS" if cell == player else "X*" if cell in boxes else "_O"
        return off_and_on_target[cell in self.targets]

    def is_won(self) -> bool:
        return self.state.boxes == self.targets

    def _placed(self, state: State) -> int:
        return len(state.boxes & self.targets)
