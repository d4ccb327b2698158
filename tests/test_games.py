"""The rules of the built-in games, against a solver that knows only their boards as text."""

import random
from collections import deque

import pytest

from ferl._vagen.formats import FORMATS, parse
from ferl._vagen.games.drawing import TILE_PIXELS
from ferl._vagen.registry import find

STEPS = {"Up": -1j, "Down": 1j, "Left": -1, "Right": 1}


def start(name: str, seed: int = 0, **config):
    game = find(name).make({"prompt_format": "no_think", "render_mode": "text"} | config)
    return game, game.reset(seed)[0]["obs_str"]


def answer(*moves: str) -> str:
    return f"<answer>{', '.join(moves)}</answer>"


def solve(observation: str) -> list[str]:
    """A shortest solution."""
    rows = [line.split() for line in observation.splitlines()[1:]]
    cells = {x + y * 1j: it for y, row in enumerate(rows) for x, it in enumerate(row)}

    def where(symbols: str) -> frozenset:
        return frozenset(place for place, symbol in cells.items() if symbol in symbols)

    goal = where("G")
    free = where("P_G") if goal else cells.keys() - where("#")
    first = (*where("PS"), where("X*"))
    paths, waiting = {first: []}, deque([first])
    while True:
        state = player, boxes = waiting.popleft()
        if player in goal if goal else boxes == where("O*S"):
            return paths[state]
        for name, step in STEPS.items():
            pushed = frozenset(box + step * (box == player + step) for box in boxes)
            after = (player + step, pushed)
            if {after[0], *pushed} <= free and len(pushed) == len(boxes) and after not in paths:
                paths[after] = [*paths[state], name]
                waiting.append(after)


@pytest.mark.parametrize(
    ("name", "config", "lengths"),
    [
        ("FrozenLake", {"size": 5, "p": 0.6, "min_solution_steps": [3, 6]}, range(3, 7)),
        ("Sokoban", {"num_boxes": 2, "min_solution_steps": [4, 9]}, range(4, 10)),
        ("sokoban", {}, range(1, 6)),
        ("frozenlake", {}, range(1, 16)),
    ],
)
def test_each_board_follows_from_its_seed_and_can_be_solved(name, config, lengths):
    boards = set()
    for seed in range(20):
        game, board = start(name, seed, **config)
        assert start(name, seed, **config)[1] == board
        boards.add(board)
        moves = solve(board)
        assert len(moves) in lengths
        _, rewards, ends, infos = zip(*(game.step(answer(move)) for move in moves), strict=True)
        assert list(ends) == [info["success"] for info in infos] == [0] * (len(moves) - 1) + [1]
        each, won = {"FrozenLake": (0.02, 1), "Sokoban": (0.1, 1), "sokoban": (0.4, 11)}.get(
            name, (0.5, 10)
        )
        assert sum(rewards) == pytest.approx(each * len(moves) + won)
    assert len(boards) == 20


@pytest.mark.parametrize(
    ("reply", "row", "reward", "is_over"),
    [
        (answer("right", "RIGHT", "Left"), "O _ _ V", 1.02, True),
        (answer("Left", "Right"), "X _ _ G", 0.02, True),
        (answer("Up", "Down", "Up", "Right"), "O P _ G", 0.02, False),
        (answer("Right", "Jump", "Right"), "O _ P G", 0, False),
        ("So: " + answer("Right"), "O _ P G", 0, False),
        (answer(), "O P _ G", 0, False),
        ("Right", "O P _ G", 0, False),
    ],
)
def test_a_turn_on_the_lake(reply, row, reward, is_over):
    game, _ = start("FrozenLake", desc=["HSFG"], max_actions_per_step=3)
    observation, *result, _ = game.step(reply)
    assert (observation["obs_str"].splitlines()[1], *result) == (row, reward, is_over)


def test_slippery_ice_sends_a_third_of_the_moves_each_way():
    def end(seed):
        game, _ = start("FrozenLake", seed, desc=["FFF", "FSF", "FFG"], is_slippery=True)
        game.step(answer("Up"))
        return game.state.player

    ends = [*map(end, range(600))]
    assert all(160 < ends.count(cell) < 240 for cell in [(0, 1), (1, 0), (1, 2)])


def test_walls_and_boxes_stop_a_box_and_the_moves_run_out():
    game, _ = start("Sokoban", num_boxes=3)
    chance = random.Random(0)
    for turn in range(1, 101):
        observation, _, is_over, _ = game.step(answer(chance.choice([*STEPS])))
        board = observation["obs_str"].partition("\n")[2]
        counts = [sum(map(board.count, symbols)) for symbols in ("PS", "X*", "O*S", "#")]
        assert counts == [1, 3, 3, 23] and is_over == (turn == 100)


@pytest.mark.parametrize("name", ["frozenlake", "sokoban"])
def test_a_picture_shows_what_the_text_does(name):
    looks = set()
    for seed in range(5):
        game, _ = start(name, seed, render_mode="vision")
        for move in solve(start(name, seed)[1]):
            [picture] = game.step(answer(move))[0]["multi_modal_input"]["<image>"]
            for y, row in enumerate(game.board()):
                for x, symbol in enumerate(row):
                    box = [TILE_PIXELS * side for side in (x, y, x + 1, y + 1)]
                    looks.add((symbol, picture.crop(box).tobytes()))
    symbols, tiles = map(set, zip(*looks, strict=True))
    assert len(looks) == len(symbols) == len(tiles) >= 5


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"size": 10**9}, "`size`"),
        ({"desc": ["SF", "G"]}, "`desc`"),
        ({"prompt_format": "think"}, "free_think"),
        ({"format_reward": "0.1"}, "`format_reward`"),
        ({"min_solution_steps": [40, 50], "reset_seed_max_tries": 50}, "no board was found"),
    ],
)
def test_a_wrong_config_is_refused_by_name(config, expected):
    with pytest.raises(ValueError, match=expected):
        start("FrozenLake", **config)


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_takes_its_own_example_and_no_turn_with_a_tag_out_of_place(name):
    game, _ = start("Sokoban", prompt_format=name)
    example = game.system_prompt().partition("For example: ")[2]
    turn = parse(name, f" {example}\n")
    assert turn["format_correct"] and turn["actions"] == ["Down", "Right"]
    chance, pieces = random.Random(0), example.replace("<", "\0<").replace(">", ">\0").split("\0")
    tags = [piece for piece in pieces if piece.startswith("<")]
    for _ in range(200):
        changed = pieces.copy()
        changed[chance.randrange(len(pieces))] = chance.choice([*tags, ""])
        is_alike = [piece for piece in changed if piece in tags] == tags
        assert parse(name, "".join(changed))["format_correct"] == is_alike
