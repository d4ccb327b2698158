# The games of train.yaml, on a few held-out seeds.
envs:
  - name: Sokoban
    n_envs: 4
    data_source: sokoban
    max_turns: 2
    response_length_per_turn: 24
    config:
      render_mode: vision
      prompt_format: no_think
      min_solution_steps: [1, 3]
  - name: FrozenLake
    n_envs: 4
    data_source: frozen_lake
    max_turns: 2
    response_length_per_turn: 24
    config:
      render_mode: vision
      prompt_format: no_think
      min_solution_steps: [1, 3]
