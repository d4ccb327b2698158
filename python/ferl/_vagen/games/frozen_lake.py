"""FrozenLake: walk to the goal without falling into a hole."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from .drawing import PLAYER, Shape, Tile
from .game import MAX_SIDE, MOVES, Cell, Game, GameConfig, State, is_within, moved, require

_ICE = Shape("rectangle", "#f0f9ff")
_HOLE = Shape("ellipse", "#111827", 2)
_GOAL = Shape("rectangle", "#16a34a")


@dataclass
class Config(GameConfig):
    max_actions_per_step: int = 5
    format_reward: float = 0.02
    size: int = 4
    p: float = 0.8
    desc: list[str] | None = None
    is_slippery: bool = False
    slip_prob: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(is_within(self.size, 2, MAX_SIDE), "size", f"from 2 to {MAX_SIDE}")
        for name in ("p", "slip_prob"):
            require(is_within(getattr(self, name), 0, 1, int | float), name, "from 0 to 1")
        if (rows := self.desc) is not None:
            cells = "".join(map(str, rows))
            is_map = isinstance(rows, list) and len({len(str(row)) for row in rows}) == 1
            is_map = is_map and set(cells) <= set("SFHG") and "S" in cells and "G" in cells
            require(is_map, "desc", "a list of equally long rows of S, F, H and G, with S and G")


@dataclass
class ClassicConfig(Config):
    render_mode: str = "vision"
    max_actions_per_step: int = 3
    format_reward: float = 0.5
    success_reward: float = 10.0


class FrozenLake(Game):
    RULES = "You are on a frozen lake. Walk to the goal. If you step into a hole, you lose."
    TILES = {  # noqa: RUF012
        "P": Tile("you", "the blue disc", [_ICE, PLAYER]),
        "G": Tile("the goal", "the green square", [_GOAL]),
        "O": Tile("a hole", "a black disc", [_ICE, _HOLE]),
        "_": Tile("ice", "a white square", [_ICE]),
        "V": Tile("you at the goal", "blue on green", [_GOAL, PLAYER]),
        "X": Tile("you in a hole", "blue on black", [_ICE, _HOLE, PLAYER]),
    }
    config: Config
    ground: dict[Cell, str]
    """Each cell's letter, as in `desc`."""

    def start(self) -> State:
        if not (rows := self.config.desc):
            return super().start()
        self.size = (len(rows), len(rows[0]))
        self.ground = {(y, x): it for y, row in enumerate(rows) for x, it in enumerate(row)}
        return State(self.random.choice([cell for cell, it in self.ground.items() if it == "S"]))

    def lay_out(self) -> list[State]:
        self.size = (self.config.size, self.config.size)
        cells = [*product(range(self.config.size), range(self.config.size))]
        self.ground = {cell: "F" if self.random.random() < self.config.p else "H" for cell in cells}
        self.ground[goal := self.random.choice(cells)] = "G"
        return [State(goal)]

    def earlier(self, state: State) -> Iterator[State]:
        cells = (moved(state.player, step) for step in MOVES.values())
        return (State(cell) for cell in cells if self.ground.get(cell) == "F")

    def move(self, step: Cell) -> float:
        for chance in (self.config.slip_prob, 2 / 3 if self.config.is_slippery else 0):
            if self.random.random() < chance:
                step = self.random.choice([(step[1], step[0]), (-step[1], -step[0])])
        if (cell := moved(self.state.player, step)) in self.ground:
            self.state = State(cell)
        return 0.0

    def symbol(self, cell: Cell) -> str:
        empty_and_occupied = {"G": "GV", "H": "OX"}.get(self.ground[cell], "_P")
        return empty_and_occupied[cell == self.state.player]

    def is_won(self) -> bool:
        return self.ground[self.state.player] == "G"

    def is_lost(self) -> bool:
        return self.ground[self.state.player] == "H"

    def system_prompt(self) -> str:
        slips = self.config.is_slippery or self.config.slip_prob > 0
        return super().system_prompt() + ("\nOn this ice you may slip sideways." if slips else "")
